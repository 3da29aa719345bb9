// Plans the nodes that work row by row, so that they share stages with each other.

#include <algorithm>
#include <cassert>

#include "planner.h"

namespace warmlane {
namespace {

bool fits(const Tensor* t, int64_t width) {
  return t && has_float_rows(t) && t->ne[0] == width && width % WIDTH_MULTIPLE == 0;
}

// Calls compute(index) for each row of `node`, which reads `a` and perhaps `b`.
RowOperation over_rows(const Tensor* node, const Tensor* a, const Tensor* b, auto compute) {
  std::vector<Access> accesses = {{node, true, true}, {a, false, true}};
  if (b) accesses.push_back({b, false, row_count(b) == row_count(node)});
  return {row_count(node), node->ne[0], accesses,
          [=](int64_t row) { compute(RowIndex(node, row)); }};
}

struct Rope {
  int width, mode, offset;

  explicit Rope(const Tensor* node)
      : width(node->op_params[1]), mode(node->op_params[2]), offset(node->op_params[15]) {}
  bool pairs_neighbours() const { return mode == ggml::ROPE_NORMAL; }
};

}  // namespace

bool Planner::add_row_operation(Tensor* node) {
  if (node->op == Op::SET_ROWS) return add_store(node);
  const Tensor *a = node->src[0], *b = node->src[1];
  const int64_t width = node->ne[0];
  if (!fits(node, width) || !fits(a, width)) return false;
  const auto add_binary = [&](auto kernel) {
    if (!fits(b, width)) return false;
    program.add_rows(
        over_rows(node, a, b, [=](RowIndex i) { kernel(i.in(node), i.in(a), i.in(b), width); }));
    return true;
  };
  switch (node->op) {
    case Op::ADD: return add_binary(kernels->add);
    case Op::MUL: return add_binary(kernels->scale);
    case Op::GLU: return node->op_params[0] == ggml::GLU_SWIGLU && add_binary(kernels->swiglu);
    case Op::ROPE: return add_rope(node);
    case Op::NORM:
    case Op::RMS_NORM:
      program.add_rows(over_rows(node, a, nullptr, [=, normalize = kernels->normalize](RowIndex i) {
        normalize(i.in(node), i.in(a), width, float_param(node, 0), node->op == Op::NORM);
      }));
      return true;
    default: return false;
  }
}

bool Planner::add_rope(Tensor* node) {
  const Rope rope(node);
  const int multiple = rope.pairs_neighbours() ? WIDTH_MULTIPLE : 2 * WIDTH_MULTIPLE;
  if (rope.mode == ggml::ROPE_VISION || rope.offset || rope.width % multiple) return false;
  const Tensor* source = node->src[0];
  const float* turns = turns_of(node);
  program.add_rows(over_rows(node, source, nullptr, [=, rotate = kernels->rotate](RowIndex i) {
    float *out = i.in(node), *in = i.in(source);
    rotate(out, in, turns + i.i2 * rope.width, rope.width, rope.pairs_neighbours());
    std::memmove(out + rope.width, in + rope.width, (node->ne[0] - rope.width) * sizeof(float));
  }));
  return true;
}

// Returns each token's cosines and sines. They come from running ggml's own rope on the pairs
// (1, 0), so every way of scaling positions is covered.
const float* Planner::turns_of(const Tensor* node) {
  for (const Tensor* table : turn_tables) {
    if (table->src[1] == node->src[1] && table->src[2] == node->src[2] &&
        !std::memcmp(table->op_params, node->op_params, sizeof node->op_params)) {
      return static_cast<float*>(table->data);
    }
  }
  const Rope rope(node);
  const int64_t tokens = node->ne[2];
  const size_t row_bytes = rope.width * sizeof(float);
  auto& pairs = program.make<std::vector<float>>(rope.width);
  for (int i = 0; i < rope.width / 2; i++) pairs[rope.pairs_neighbours() ? 2 * i : i] = 1;
  Tensor& source = program.make<Tensor>() = {.type = Type::F32,
                                             .ne = {rope.width, 1, tokens, 1},
                                             .nb = {sizeof(float)},
                                             .data = pairs.data()};

  Tensor& table = program.make<Tensor>(*node);
  std::copy_n(source.ne, 4, table.ne);
  table.nb[1] = table.nb[2] = row_bytes, table.nb[3] = tokens * row_bytes;
  table.src[0] = &source;
  table.data = program.make<std::vector<float>>(tokens * rope.width).data();
  program.add_node(&table);
  turn_tables.push_back(&table);
  return static_cast<float*>(table.data);
}

// Writes keys or values into their cells.
bool Planner::add_store(Tensor* node) {
  const Tensor *source = node->src[0], *cells = node->src[1];
  const int64_t width = node->ne[0], rows = source->ne[1];
  if (node->type != Type::F16 || !fits(source, width) || row_count(source) != rows ||
      cells->type != Type::I64) {
    return false;
  }
  const auto compute = [=, to_halves = kernels->to_halves](int64_t row) {
    const int64_t cell =
        *reinterpret_cast<int64_t*>(static_cast<char*>(cells->data) + row * cells->nb[0]);
    assert(0 <= cell && cell < node->ne[1]);
    to_halves(array_of(node).row<Half>(cell), array_of(source).row<float>(row), width);
  };
  program.add_rows(
      {rows, width, {{node, true, false}, {source, false, true}, {cells, false, false}}, compute});
  return true;
}

}  // namespace warmlane
