// Attention for many queries on the same cells, as in a prompt. Each query occupies one element
// of a vector, so that a cell is read once for all of them and no sum crosses elements.
#pragma once

#include "attention_cells.h"

namespace warmlane {
namespace {

constexpr int WIDE_QUERIES = 3 * ELEMENTS;

template <int VECTORS>
class WideAttention {
 public:
  WideAttention(const Tokens& tokens, int64_t kv_head, int first_query, int queries)
      : tokens(tokens), kv_head(kv_head), first_query(first_query), queries(queries) {}

  // Returns whether all results are finite.
  [[gnu::noinline]] bool compute() {
    begin();
    for_each_block(tokens, [&](const Cells& block, const Cells& next) { attend_to(block, next); });
    return finish();
  }

 private:
  // Padded, since rows that lie a power of two apart evict each other from the CPU's cache.
  static constexpr int STRIDE = MAX_HEAD_SIZE + 16;
  static constexpr int AT_ONCE = REGISTERS == 32 || VECTORS == 1 ? 8 : 4;

  void begin() {
    const float* rows[VECTORS * ELEMENTS];
    for (int i = 0; i < VECTORS * ELEMENTS; i++) {
      // Spare elements repeat the last query.
      const int query = first_query + std::min(i, queries - 1);
      rows[i] = tokens.query(kv_head, query);
      masks[i] = tokens.mask(tokens.token(query));
      highest[i / ELEMENTS][i % ELEMENTS] = tokens.first_highest(kv_head, query);
    }
    for (int v = 0; v < VECTORS; v++) {
      total[v] = all(tokens.first_total());
      for (int d = 0; d < key_size; d += ELEMENTS) {
        Floats square[ELEMENTS];
        EACH(i, ELEMENTS) square[i] = load(rows[v * ELEMENTS + i] + d) * query_factor(op);
        transpose(square);
        EACH(i, ELEMENTS) query[d + i][v] = square[i];
      }
    }
    std::memset(sum, 0, value_size * sizeof sum[0]);
  }

  void attend_to(const Cells& block, const Cells& next) {
    const int padded = (block.count + AT_ONCE - 1) / AT_ONCE * AT_ONCE;
    widen_cells(op.keys, block, padded, next);
    multiply<STRIDE, 1>(score, padded, query, key_size,
                        [](Floats*, int) INLINED { return Floats{}; });
    for (int c = 0; op.score_cap && c < block.count; c++) {
      EACH(v, VECTORS) score[c][v] = capped(op, score[c][v]);
    }
    for (uint32_t left = block.masked; left; left &= left - 1) {
      const int c = __builtin_ctz(left);
      for (int i = 0; i < VECTORS * ELEMENTS; i++) biases[c][i] = masks[i][block.columns[c]];
    }
    for (uint32_t left = block.masked; left; left &= left - 1) {
      const int c = __builtin_ctz(left);
      EACH(v, VECTORS)
        score[c][v] = fused(widen(biases[c] + v * ELEMENTS), all(LOG2_E), score[c][v]);
    }
    Floats shrink[VECTORS];
    weigh(block.count, shrink);
    widen_cells(op.values, block, block.count, next);
    const auto so_far = [&](Floats* sums, int v) INLINED { return sums[v] * shrink[v]; };
    multiply<1, STRIDE>(sum, value_size, score, block.count, so_far);
  }

  void widen_cells(const Array& cache, const Cells& block, int count, const Cells& next) {
    if (op.has_q8_cells) widen_cells<Q8Cells>(cache, block, count, next);
    else widen_cells<HalfCells>(cache, block, count, next);
  }

  template <typename Format>
  void widen_cells(const Array& cache, const Cells& block, int count, const Cells& next) {
    const int size = cache.size[0], bytes = Format::bytes(size);
    for (int c = 0; c < count; c++) {
      const char* row = tokens.cell(cache, kv_head, block.cells[c]);
      for (int d = 0; d < size; d += ELEMENTS) store(wide + c * STRIDE + d, Format::read(row, d));
      if (c < next.count) prefetch_row(tokens.cell(cache, kv_head, next.cells[c]), bytes);
    }
  }

  // out[i] = start(out[i]) + the sum over j of wide[i * I_STEP + j * J_STEP] * in[j]
  template <int I_STEP, int J_STEP>
  INLINE void multiply(Floats (*out)[VECTORS], int outs, const Floats (*in)[VECTORS], int ins,
                       auto start) {
    for (int first = 0; first < outs; first += AT_ONCE) {
      Floats sums[AT_ONCE][VECTORS];
      EACH(i, AT_ONCE)
        EACH(v, VECTORS) sums[i][v] = start(out[first + i], v);
      const float* factors = wide + first * I_STEP;
      for (int j = 0; j < ins; j++, factors += J_STEP) {
        EACH(i, AT_ONCE)
          EACH(v, VECTORS) {
            sums[i][v] = fused(all(factors[i * I_STEP]), in[j][v], sums[i][v]);
          }
      }
      EACH(i, AT_ONCE)
        EACH(v, VECTORS) out[first + i][v] = sums[i][v];
    }
  }

  // Turns scores into weights relative to the highest so far. The caller must then multiply the
  // earlier sums by `shrink`.
  INLINE void weigh(int cells, Floats (&shrink)[VECTORS]) {
    Floats now[VECTORS], weights[VECTORS];
    EACH(v, VECTORS) now[v] = highest[v];
    for (int c = 0; c < cells; c++)
      EACH(v, VECTORS) now[v] = larger(now[v], score[c][v]);
    EACH(v, VECTORS) weights[v] = total[v] * (shrink[v] = power_of_two(highest[v] - now[v]));
    for (int c = 0; c < cells; c++) {
      EACH(v, VECTORS) weights[v] += score[c][v] = power_of_two(score[c][v] - now[v]);
    }
    EACH(v, VECTORS) highest[v] = now[v], total[v] = weights[v];
  }

  bool finish() {
    Floats zero_if_finite = {};
    for (int v = 0; v < VECTORS; v++) {
      float* rows[ELEMENTS];
      EACH(i, ELEMENTS)
        rows[i] = tokens.result(kv_head, first_query + std::min(v * ELEMENTS + i, queries - 1));
      const Floats factor = total[v] == 0.f ? Floats{} : 1.f / total[v];
      for (int d = 0; d < value_size; d += ELEMENTS) {
        Floats square[ELEMENTS];
        EACH(i, ELEMENTS) zero_if_finite += 0.f * (square[i] = sum[d + i][v] * factor);
        transpose(square);
        EACH(i, ELEMENTS) store(rows[i] + d, square[i]);
      }
    }
    return reduce(SUM, zero_if_finite) == 0;
  }

  const Tokens& tokens;
  const Attention& op = tokens.op;
  const int64_t kv_head;
  const int first_query, queries;
  const int key_size = op.keys.size[0], value_size = op.values.size[0];

  const Half* masks[VECTORS * ELEMENTS];
  Floats query[MAX_HEAD_SIZE][VECTORS], sum[MAX_HEAD_SIZE][VECTORS];
  Floats highest[VECTORS] = {}, total[VECTORS];

  Floats score[BLOCK_CELLS][VECTORS];
  Half biases[BLOCK_CELLS][VECTORS * ELEMENTS];
  alignas(Floats) float wide[BLOCK_CELLS * STRIDE];  // The block's keys, and then its values.
};

}  // namespace
}  // namespace warmlane
