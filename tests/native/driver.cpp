// Runs one kernel of the instruction set SET, without ggml, so that it can run under an emulator.
// The arguments are the kernel and its sizes. Arrays come on stdin, and results leave on stdout.
// Each array has an allocation of exactly its size, so AddressSanitizer sees any step beyond it.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "../../native/kernels.h"

using namespace warmlane;
using std::vector;

const Kernels& kernels = SET;
char** arguments;

double number() { return std::atof(*arguments++); }

template <typename T>
vector<T> take(size_t count) {
  vector<T> values(count);
  if (count && std::fread(values.data(), sizeof(T), count, stdin) != count) std::abort();
  return values;
}

void give(const auto& values) {
  std::fwrite(values.data(), sizeof values[0], values.size(), stdout);
}

// Gives the results, and then the weights as they are read back.
void product() {
  const Product& product = *kernels.product(Type(int(number())));
  const int rows = number(), columns = number(), tokens = number();
  const int blocks = columns / product.block_columns, row_bytes = blocks * product.block_bytes;
  const auto source = take<char>(rows * row_bytes);
  const auto activations = take<float>(tokens * columns);

  const size_t stride = tokens * product.input_bytes;
  vector<char> inputs((columns + CHUNK_COLUMNS - 1) / CHUNK_COLUMNS * stride);
  for (int t = 0; t < tokens; t++) {
    for (int c = 0; c < columns; c += CHUNK_COLUMNS) {
      char* input = &inputs[c / CHUNK_COLUMNS * stride + t * product.input_bytes];
      product.quantize(&activations[t * columns + c], std::min(CHUNK_COLUMNS, columns - c), input);
    }
  }
  vector<float> results(tokens * rows), weights(rows * columns);
  for (int first = 0; first < rows; first += product.panel_rows) {
    const int count = std::min(product.panel_rows, rows - first);
    vector<char> panel(product.panel_rows * row_bytes);
    product.pack(&source[first * row_bytes], count, blocks, panel.data());
    vector<float*> outputs;
    for (int t = 0; t < tokens; t++) outputs.push_back(&results[t * rows + first]);
    product.multiply(panel.data(), count, blocks, inputs.data(), stride, outputs.data(), tokens);
    for (int r = 0; r < count; r++)
      product.read_row(panel.data(), r, blocks, &weights[(first + r) * columns]);
  }
  give(results), give(weights);
}

template <typename T>
Array view(vector<T>& values, int64_t n0, int64_t n1, int64_t n2, int64_t n3) {
  const size_t row = n0 * sizeof(T);
  char* data = values.empty() ? nullptr : reinterpret_cast<char*>(values.data());
  return {data, {n0, n1, n2, n3}, {sizeof(T), row, n1 * row, n2 * n1 * row}};
}

void attention() {
  const int slices = number(), heads = number(), tokens = number(), key_size = number();
  const int streams = number(), kv_heads = number(), cells = number(), value_size = number();
  const int columns = number(), listed = number(), has_sinks = number(),
            words = (columns + 63) / 64;
  const float scale = number(), cap = number();
  auto q = take<float>(slices * heads * tokens * key_size);
  const bool is_q8 = number();
  const auto halves = [&](int size) { return is_q8 ? size / 32 * 17 : size; };
  auto k = take<Half>(streams * kv_heads * cells * halves(key_size));
  auto v = take<Half>(streams * kv_heads * cells * halves(value_size));
  const auto cache = [&](vector<Half>& values, int size) {
    Array array = view(values, halves(size), cells, kv_heads, streams);
    array.size[0] = size;
    return array;
  };
  auto mask = take<Half>(slices * tokens * columns);
  auto lists = take<int32_t>(listed * slices * columns);
  auto sinks = take<float>(has_sinks * heads);
  vector<MaskBits> bits(slices * tokens * words);
  for (int row = 0; row < slices * tokens; row++)
    kernels.read_mask(&mask[row * columns], columns, &bits[row * words]);
  vector<float> results(slices * tokens * heads * value_size);
  const Attention op = {
      .queries = view(q, key_size, tokens, heads, slices),
      .keys = cache(k, key_size),
      .values = cache(v, value_size),
      .mask = view(mask, columns, tokens, 1, slices),
      .mask_bits = view(bits, words, tokens, 1, slices),
      .cell_lists = view(lists, columns, slices, 1, 1),
      .results = view(results, value_size, heads, tokens, slices),
      .sinks = has_sinks ? sinks.data() : nullptr,
      .scale = scale,
      .score_cap = cap,
      .has_q8_cells = is_q8,
  };
  for (int slice = 0; slice < slices; slice++)
    kernels.attend(op, slice, {0, tokens}, {0, kv_heads});
  give(results);
}

void low_rank() {
  const int rows = number(), columns = number(), rank = number();
  const float scale = number();
  const int tokens = number();
  const auto a = take<Half>(rank * columns), b = take<Half>(rows * rank);
  auto inputs = take<float>(tokens * columns), results = take<float>(tokens * rows);
  vector<float*> in, out;
  for (int t = 0; t < tokens; t++)
    in.push_back(&inputs[t * columns]), out.push_back(&results[t * rows]);
  kernels.add_low_rank({a.data(), b.data(), rows, columns, rank, scale}, in.data(), out.data(),
                       tokens);
  give(results);
}

// Gives the result of each row kernel in turn.
void rows() {
  const int width = number();
  const float epsilon = number();
  const auto a = take<float>(width), b = take<float>(width);
  vector<float> out(width);
  for (auto kernel : {kernels.add, kernels.scale, kernels.swiglu}) {
    kernel(out.data(), a.data(), b.data(), width), give(out);
  }
  for (bool centers : {false, true})
    kernels.normalize(out.data(), a.data(), width, epsilon, centers), give(out);
  for (bool neighbours : {false, true})
    kernels.rotate(out.data(), a.data(), b.data(), width, neighbours), give(out);
  vector<Half> halves(width);
  kernels.to_halves(halves.data(), a.data(), width), give(halves);
}

int main(int, char** all_arguments) {
  const std::string kernel = all_arguments[1];
  arguments = all_arguments + 2;
  if (kernel == "product") product();
  else if (kernel == "attention") attention();
  else if (kernel == "low_rank") low_rank();
  else rows();
}
