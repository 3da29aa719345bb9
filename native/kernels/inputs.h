// One chunk of a token's activations, in the form that each family of weights multiplies.
// For quantized weights that is signed bytes, with a scale for each block of the weights.
#pragma once

#include "vectors.h"

namespace warmlane {
namespace {

constexpr float SMALLEST_SCALE = 1e-30f;  // So that its inverse is finite.

// Rounds `x`, writes it as bytes, and returns it.
INLINE Floats round_into(int8_t* bytes, Floats x) {
  const Floats rounded = x + WHOLE;
  keep_low_bytes((Words)rounded, bytes);
  return rounded - WHOLE;
}

// Combines the vectors that hold COLUMNS columns from `first` on.
template <int COLUMNS>
INLINE Floats across(auto combine, int first, auto vector) {
  Floats result = vector(first);
  EACH(i, COLUMNS / ELEMENTS - 1) result = combine(result, vector(first + (i + 1) * ELEMENTS));
  return result;
}

INLINE Words to_integers(Floats whole) { return (Words)(whole + WHOLE) - WHOLE_BITS; }

struct FloatInput {
  float values[CHUNK_COLUMNS];

  static void quantize(const float* x, int columns, void* input) {
    std::memcpy(input, x, columns * sizeof(float));
  }
};

struct SmallInput {
  static constexpr int BLOCKS = CHUNK_COLUMNS / 32, PADDED = std::max(BLOCKS, ELEMENTS);

  int8_t bytes[BLOCKS][32];
  float scales[BLOCKS];
  // The initial value of each block's integer sum. It is chosen so that the final sum, read as a
  // float, is WHOLE + the sum of (code - ZERO) * byte.
  uint32_t starts[BLOCKS];

  template <int ZERO>
  static void quantize(const float* x, int columns, void* input) {
    SmallInput& out = *static_cast<SmallInput*>(input);
    const auto size = [&](int c) INLINED { return magnitude(load(x + c)); };
    EACH(i, PADDED / ELEMENTS) {  // Each block occupies one element.
      const int first = i * ELEMENTS, count = std::min(BLOCKS, columns / 32) - first;
      const auto peak = [&](int b) INLINED {
        return b < count ? across<32>(MAXIMUM, 32 * (first + b), size) : Floats{};
      };
      const Floats scales = larger(all(SMALLEST_SCALE), reduce_each(MAXIMUM, peak) / 127.f);
      const Floats inverses = 1.f / scales;
      const auto sum = [&](int b) INLINED {
        const auto rounded = [&](int c) INLINED {
          return round_into(out.bytes[first + b] + c, load(x + 32 * (first + b) + c) * inverses[b]);
        };
        return b < BLOCKS && b < count ? across<32>(SUM, 0, rounded) : Floats{};
      };
      const Words starts = WHOLE_BITS - ZERO * to_integers(reduce_each(SUM, sum));
      std::memcpy(out.scales + first, &scales, std::min(sizeof scales, sizeof out.scales));
      std::memcpy(out.starts + first, &starts, std::min(sizeof starts, sizeof out.starts));
    }
  }
};

// The scale is chosen so that the magnitudes of each run of 16 bytes add up to at most 1,023. Every
// sum that one factor scales then fits 16 bits, so one instruction can scale it and add it. This
// makes the scale coarser only where 16 activations average over half of the block's peak.
struct LargeInput {
  static constexpr int RUNS = 16;
  static constexpr float RUN_BOUND = 1023 - 8;  // Rounding adds up to a half to each byte.

  int8_t bytes[256];
  uint32_t starts[RUNS];  // -32 times the sum of each run, in the format of `add_dots`' sums.
  int16_t sums[8];        // The sum of each 32 bytes, in the order of the weights' mins.
  float scale;

  static void quantize(const float* x, int, void* input) {
    static_cast<LargeInput*>(input)->fill(x);
  }

 private:
  void fill(const float* x) {
    const auto size = [&](int c) INLINED { return magnitude(load(x + c)); };
    Floats needed = across<256>(MAXIMUM, 0, size) / 127.f;
    EACH(i, RUNS / ELEMENTS) {
      const auto run = [&](int r) INLINED { return across<16>(SUM, 16 * r, size); };
      needed = larger(needed, reduce_each(SUM, run, i * ELEMENTS) / RUN_BOUND);
    }
    scale = std::max(reduce(MAXIMUM, needed), SMALLEST_SCALE);

    const float inverse = 1 / scale;
    Floats runs[RUNS];
    const auto rounded = [&](int c)
                             INLINED { return round_into(bytes + c, load(x + c) * inverse); };
    EACH(r, RUNS) runs[r] = across<16>(SUM, 16 * r, rounded);
    Words low_half;
    EACH(element, ELEMENTS) low_half[element] = element % 4 < 2 ? ~0u : 0;
    const auto whole_run = [&](int r) INLINED { return runs[r]; };
    const auto half_run = [&](int r) INLINED { return (Floats)((Words)runs[r] & low_half); };
    uint32_t totals[RUNS];
    EACH(i, RUNS / ELEMENTS) {
      const Words total = to_integers(reduce_each(SUM, whole_run, i * ELEMENTS));
      Words start = -(total * 32);
      if constexpr (SUMS_IN_HALVES) {
        const Words low = -(to_integers(reduce_each(SUM, half_run, i * ELEMENTS)) * 32);
        start = (low & 0xFFFF) | (start - low) << 16;
      }
      store(totals + i * ELEMENTS, total);
      store(starts + i * ELEMENTS, start);
    }
    constexpr int PARTS[] = {0, 2, 1, 3, 4, 6, 5, 7};
    EACH(i, 8) sums[i] = totals[2 * PARTS[i]] + totals[2 * PARTS[i] + 1];
  }
};

}  // namespace
}  // namespace warmlane
