// An adapter's part of a product: outputs += B (A inputs) * scale. Both matrices are thin, so they
// are multiplied as floats, and each of their values is loaded once for a few tokens.
#pragma once

#include "vectors.h"

namespace warmlane {
namespace {

template <int TOKENS>
INLINE void shrink(const LowRank& op, const float* const* inputs, float (*thin)[MAX_RANK]) {
  constexpr int RANKS = REGISTERS == 32 ? RANK_MULTIPLE : 2;
  for (int first = 0; first < op.rank; first += RANKS) {
    Floats sums[TOKENS][RANKS] = {};
    for (int64_t i = 0; i < op.columns; i += ELEMENTS) {
      EACH(r, RANKS) {
        const Floats weights = widen(op.a + (first + r) * op.columns + i);
        EACH(t, TOKENS) sums[t][r] = fused(weights, load(inputs[t] + i), sums[t][r]);
      }
    }
    EACH(t, TOKENS)
      EACH(r, RANKS) thin[t][first + r] = reduce(SUM, sums[t][r]) * op.scale;
  }
}

template <int TOKENS>
INLINE void expand(const LowRank& op, const float (*thin)[MAX_RANK], float* const* outputs) {
  constexpr int VECTORS = WIDTH_MULTIPLE / ELEMENTS;
  const Half* b = op.b;
  for (int64_t row = 0; row < op.rows; row += WIDTH_MULTIPLE) {
    Floats sums[TOKENS][VECTORS];
    EACH(t, TOKENS)
      EACH(v, VECTORS) sums[t][v] = load(outputs[t] + row + v * ELEMENTS);
    for (int r = 0; r < op.rank; r++, b += WIDTH_MULTIPLE) {
      EACH(v, VECTORS) {
        const Floats weights = widen(b + v * ELEMENTS);
        EACH(t, TOKENS) sums[t][v] = fused(weights, all(thin[t][r]), sums[t][v]);
      }
    }
    EACH(t, TOKENS)
      EACH(v, VECTORS) store(outputs[t] + row + v * ELEMENTS, sums[t][v]);
  }
}

template <int TOKENS = LOW_RANK_TOKENS>
void add_low_rank(const LowRank& op, const float* const* inputs, float* const* outputs,
                  int tokens) {
  if constexpr (TOKENS > 1) {
    if (tokens < TOKENS) return add_low_rank<TOKENS - 1>(op, inputs, outputs, tokens);
  }
  float thin[TOKENS][MAX_RANK];
  shrink<TOKENS>(op, inputs, thin);
  expand<TOKENS>(op, thin, outputs);
}

}  // namespace
}  // namespace warmlane
