// Attention for the few queries of a decode. A vector holds dimensions of one cell.
//
// A decode is limited by memory bandwidth. A cell's heads are adjacent in memory, so each block of
// cells is read for all the KV heads before the next block is.
#pragma once

#include "attention_cells.h"

namespace warmlane {
namespace {

constexpr int NARROW_QUERIES = 32;  // The most queries at once, summed over the KV heads.

template <typename Format>
class NarrowAttention {
 public:
  NarrowAttention(const Tokens& tokens, Range kv_heads, int first_query, int queries)
      : tokens(tokens), kv_heads(kv_heads), first_query(first_query), queries(queries) {}

  // Returns whether all results are finite.
  [[gnu::noinline]] bool compute() {
    begin();
    for_each_block(tokens, [&](const Cells& block, const Cells& next) { attend_to(block, next); });
    return finish();
  }

 private:
  static constexpr int AT_ONCE = 4;  // Queries that share each load of a cell.
  static constexpr int BLOCK_VECTORS = BLOCK_CELLS / ELEMENTS;

  struct Query {
    Floats total;
    float highest;
    alignas(Floats) float weights[BLOCK_CELLS];
    alignas(Floats) float query[MAX_HEAD_SIZE], sum[MAX_HEAD_SIZE];
  };

  // The rows of one KV head for a block of cells, and the rows to prefetch meanwhile.
  struct Rows {
    const char *now[BLOCK_CELLS], *next[BLOCK_CELLS];
  };

  void for_each_query(auto visit) {
    Query* state = states;
    for (int64_t kv_head = kv_heads.first; kv_head < kv_heads.end; kv_head++) {
      for (int i = 0; i < queries; i++) visit(*state++, kv_head, first_query + i);
    }
  }

  void begin() {
    for_each_query([&](Query& state, int64_t kv_head, int i) {
      state.total = Floats{tokens.first_total()};
      state.highest = tokens.first_highest(kv_head, i);
      const float* query = tokens.query(kv_head, i);
      for (int d = 0; d < key_size; d += ELEMENTS) {
        store(state.query + d, load(query + d) * query_factor(op));
      }
      std::memset(state.sum, 0, value_size * sizeof(float));
    });
  }

  bool finish() {
    Floats zero_if_finite = {};
    for_each_query([&](Query& state, int64_t kv_head, int i) {
      const float total = reduce(SUM, state.total), factor = total == 0 ? 0 : 1 / total;
      float* result = tokens.result(kv_head, i);
      for (int d = 0; d < value_size; d += ELEMENTS) {
        store(result + d, load(state.sum + d) * factor);
        zero_if_finite += 0.f * load(result + d);
      }
    });
    return reduce(SUM, zero_if_finite) == 0;
  }

  void attend_to(const Cells& block, const Cells& next_block) {
    for (int i = 0; i < queries; i++) {
      Half halves[BLOCK_CELLS] = {};
      const Half* mask = tokens.mask(tokens.token(first_query + i));
      for (int c = 0; block.masked && c < block.count; c++) halves[c] = mask[block.columns[c]];
      for (int c = block.count; c < BLOCK_CELLS; c++) halves[c] = HIDDEN;
      EACH(v, BLOCK_VECTORS) biases[i][v] = widen(halves + v * ELEMENTS) * LOG2_E;
    }
    Query* state = states;
    for (int64_t kv_head = kv_heads.first; kv_head < kv_heads.end; kv_head++, state += queries) {
      const bool last = kv_head + 1 == kv_heads.end;
      const Cells& next = last && next_block.count ? next_block : block;
      const int64_t next_head = last ? kv_heads.first : kv_head + 1;
      Rows keys, values;
      find(keys.now, op.keys, kv_head, block), find(keys.next, op.keys, next_head, next);
      find(values.now, op.values, kv_head, block), find(values.next, op.values, next_head, next);
      for (int i = 0; i < queries; i += AT_ONCE) {
        attend_with_up_to<AT_ONCE>(queries - i, state + i, biases + i, keys, values, block.count);
      }
    }
  }

  INLINE void find(const char** rows, const Array& cache, int64_t kv_head, const Cells& block) {
    const char* first = tokens.cell(cache, kv_head, 0);
    const size_t stride = cache.stride[1];
    for (int c = 0; c < BLOCK_CELLS; c++) rows[c] = first + block.cells[c] * stride;
  }

  template <int COUNT>
  void attend_with_up_to(int count, Query* state, const Floats (*bias)[BLOCK_VECTORS],
                         const Rows& keys, const Rows& values, int cells) {
    if constexpr (COUNT > 1) {
      if (count < COUNT)
        return attend_with_up_to<COUNT - 1>(count, state, bias, keys, values, cells);
    }
    const int vectors = (cells + ELEMENTS - 1) / ELEMENTS;
    for (int v = 0; v < vectors; v++) score<COUNT>(state, keys, v * ELEMENTS);
    for (int i = 0; i < COUNT; i++) weigh(state[i], bias[i], vectors);
    constexpr int MOST = REGISTERS / 8;
    int d = 0;
    for (; d + MOST * ELEMENTS <= value_size; d += MOST * ELEMENTS)
      add_values<COUNT, MOST>(state, values, cells, d);
    for (; d < value_size; d += ELEMENTS) add_values<COUNT, 1>(state, values, cells, d);
  }

  // Scores the ELEMENTS cells from `first` on.
  template <int COUNT>
  INLINE void score(Query* state, const Rows& keys, int first) {
    constexpr int CELLS = REGISTERS / 8;
    Floats products[COUNT][ELEMENTS];
    for (int c = 0; c < ELEMENTS; c += CELLS) {
      Floats sums[COUNT][CELLS] = {};
      for (int d = 0; d < key_size; d += ELEMENTS) {
        EACH(j, CELLS) {
          const Floats key = Format::read(keys.now[first + c + j], d);
          EACH(i, COUNT) sums[i][j] = fused(key, load(state[i].query + d), sums[i][j]);
        }
      }
      EACH(j, CELLS) prefetch_row(keys.next[first + c + j], Format::bytes(key_size));
      EACH(i, COUNT)
        EACH(j, CELLS) products[i][c + j] = sums[i][j];
    }
    for (int i = 0; i < COUNT; i++) {
      store(state[i].weights + first,
            reduce_each(SUM, [&](int c) INLINED { return products[i][c]; }));
    }
  }

  // Turns scores into weights relative to the highest so far, and rescales what was summed before.
  void weigh(Query& state, const Floats* bias, int vectors) {
    Floats scores[BLOCK_VECTORS], tops = all(state.highest);
    for (int v = 0; v < vectors; v++) {
      scores[v] = load(state.weights + v * ELEMENTS);
      scores[v] = (op.score_cap ? capped(op, scores[v]) : scores[v]) + bias[v];
      tops = larger(tops, scores[v]);
    }
    if (const float top = reduce(MAXIMUM, tops); top > state.highest) {
      const Floats shrink = power_of_two(all(state.highest - top));
      for (int d = 0; d < value_size; d += ELEMENTS)
        store(state.sum + d, load(state.sum + d) * shrink);
      state.total *= shrink;
      state.highest = top;
    }
    for (int v = 0; v < vectors; v++) {
      const Floats weights = power_of_two(scores[v] - state.highest);
      store(state.weights + v * ELEMENTS, weights);
      state.total += weights;
    }
  }

  template <int COUNT, int VECTORS>
  INLINE void add_values(Query* state, const Rows& values, int cells, int first) {
    Floats sums[COUNT][VECTORS];
    EACH(i, COUNT)
      EACH(v, VECTORS) sums[i][v] = load(state[i].sum + first + v * ELEMENTS);
    for (int c = 0; c < cells; c++) {
      prefetch_row(values.next[c] + Format::bytes(first), Format::bytes(VECTORS * ELEMENTS));
      EACH(v, VECTORS) {
        const Floats value = Format::read(values.now[c], first + v * ELEMENTS);
        EACH(i, COUNT) sums[i][v] = fused(value, all(state[i].weights[c]), sums[i][v]);
      }
    }
    EACH(i, COUNT)
      EACH(v, VECTORS) store(state[i].sum + first + v * ELEMENTS, sums[i][v]);
  }

  const Tokens& tokens;
  const Attention& op = tokens.op;
  const Range kv_heads;
  const int first_query, queries;  // Counted within each KV head.
  const int key_size = op.keys.size[0], value_size = op.values.size[0];

  Query states[NARROW_QUERIES];
  Floats biases[NARROW_QUERIES][BLOCK_VECTORS];
};

}  // namespace
}  // namespace warmlane
