// Plans a product and a lookup on sharded weights, with kernels that only say what they are given.
// Prints a line for each read of a panel: the thread, and the region of the buffer that it lies in.

#include <cstdio>
#include <cstdlib>

#include "../../native/ggml/planner.h"
#include "../../native/ggml/shards.h"

using namespace warmlane;

constexpr int PANEL_ROWS = 4, COLUMNS = 32, TOKENS = 200;
const Weights* weights;
int thread;

void note(const char* what, const void* panel) {
  const size_t offset = static_cast<const char*>(panel) - weights->data;
  std::printf("%s %d %zu %zu\n", what, thread, offset / weights->region_bytes, offset);
}

const Product SPY = {
    .panel_rows = PANEL_ROWS,
    .block_columns = COLUMNS,
    .block_bytes = 64,
    .input_bytes = 64,
    .quantize = [](const float*, int, void*) {},
    .multiply = [](const void* panel, auto...) { note("multiply", panel); },
    .read_row = [](const void* panel, auto...) { note("read", panel); },
};
const Kernels SPIES = {.product = [](Type) { return &SPY; }};

ggml::BufferType plain = {.alloc_buffer = [](ggml::BufferType*, size_t) {
  return new ggml::Buffer{.free_buffer = [](ggml::Buffer*) {}};
}};
ggml::Device cpu = {.get_buffer_type = [](ggml::Device*) { return &plain; }};

Tensor floats(int64_t width, Op op = Op::NONE, Tensor* a = nullptr, Tensor* b = nullptr) {
  const size_t row = width * sizeof(float);
  return {.ne = {width, TOKENS, 1, 1},
          .nb = {sizeof(float), row, TOKENS * row, TOKENS * row},
          .op = op,
          .flags = ggml::FLAG_COMPUTE,
          .src = {a, b},
          .data = new float[width * TOKENS]};
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]), rows = std::atoi(arguments[3]);
  shard_cpus.resize(std::atoi(arguments[2]));
  selection = {&SPIES, ~0ull};
  ggml::BufferType* type = &panels_buffer_type;
  type->device = &cpu;
  Tensor matrix = {.type = Type::F16, .ne = {COLUMNS, rows, 1, 1}};
  matrix.buffer = type->alloc_buffer(type, type->get_alloc_size(type, &matrix));
  matrix.data = matrix.buffer->get_base(matrix.buffer);
  weights = new Weights(&matrix);

  int32_t ids[TOKENS];
  for (int t = 0; t < TOKENS; t++) ids[t] = t * 7 % rows;
  Tensor id_list = {.type = Type::I32, .nb = {sizeof(int32_t)}, .data = ids};
  Tensor inputs = floats(COLUMNS, Op::GET_ROWS, &matrix, &id_list);
  Tensor product = floats(rows, Op::MUL_MAT, &matrix, &inputs);
  Tensor* nodes[] = {&inputs, &product};
  Program program(threads);
  std::vector<char> input_memory;
  Planner(program, input_memory).add(nodes);
  // One thread after another, so each takes every job that it is allowed to.
  for (Tensor* stage : program.start()) {
    const auto& params = *reinterpret_cast<ggml::CustomParams*>(stage->op_params);
    for (thread = 0; thread < threads; thread++)
      params.fun(stage, thread, threads, params.userdata);
  }
  std::fflush(stdout);
  std::_Exit(0);  // Nothing above is freed, which the sanitizer would report.
}
