// The inner loops of the product, which multiply one chunk of a panel by a tile of a few tokens,
// with all sums in registers. There is one kernel for each family of blocks.
//
// A kernel reads either the packed blocks or their `Unpacked` form, which needs no shifts or masks.
// It calls `step()` once for each 32 columns, which is when the next chunk is prefetched.
#pragma once

#include "blocks.h"
#include "inputs.h"

namespace warmlane {
namespace {

using Results = Floats[PANEL_VECTORS];  // One token's results for a panel.

// How many tokens' sums fit the registers, if a token needs `vectors` registers per panel vector.
constexpr int tile_tokens(int vectors) { return REGISTERS * 3 / 4 / PANEL_VECTORS / vectors; }

struct FloatKernel {
  using Input = FloatInput;
  static constexpr int TILE_TOKENS = tile_tokens(1);
  template <typename Block>
  static constexpr auto QUANTIZE = Input::quantize;

  struct Unpacked {
    Floats columns[32][PANEL_VECTORS];

    INLINE void fill(const auto& block) {
      EACH(c, 32)
        EACH(v, PANEL_VECTORS) columns[c][v] = block.column(c, v);
    }
    INLINE Floats column(int c, int v) const { return columns[c][v]; }
  };

  template <int TOKENS>
  INLINE static void add(Results* results, const auto* blocks, int count, const Input* inputs,
                         auto step) {
    Results totals[TOKENS];
    EACH(t, TOKENS)
      EACH(v, PANEL_VECTORS) totals[t][v] = results[t][v];
    for (int b = 0; b < count; b++) {
      step();
      _Pragma("GCC unroll 2") for (int c = 0; c < 32; c++) {
        Floats column[PANEL_VECTORS];
        EACH(v, PANEL_VECTORS) column[v] = blocks[b].column(c, v);
        EACH(t, TOKENS)
          EACH(v, PANEL_VECTORS) {
            totals[t][v] = fused(column[v], all(inputs[t].values[32 * b + c]), totals[t][v]);
          }
      }
    }
    EACH(t, TOKENS)
      EACH(v, PANEL_VECTORS) results[t][v] = totals[t][v];
  }

  static void read_row(const auto& block, int v, int element, float* weights) {
    for (int c = 0; c < 32; c++) weights[c] = block.column(c, v)[element];
  }
};

// CODE_BITS matters only with SUMS_IN_HALVES, where wider codes overflow the 16-bit sums sooner.
template <int CODE_BITS>
struct SmallKernel {
  using Input = SmallInput;
  static constexpr int TILE_TOKENS = std::max(4, tile_tokens(2));
  template <typename Block>
  static constexpr auto QUANTIZE = Input::quantize<Block::ZERO>;

  struct Unpacked {
    Words groups[8][PANEL_VECTORS];
    Floats scales[PANEL_VECTORS];

    INLINE void fill(const auto& block) {
      EACH(g, 8)
        EACH(v, PANEL_VECTORS) groups[g][v] = block.codes(g, v);
      EACH(v, PANEL_VECTORS) scales[v] = block.scale(v);
    }
    INLINE Words codes(int g, int v) const { return groups[g][v]; }
    INLINE Floats scale(int v) const { return scales[v]; }
  };

  template <int TOKENS>
  INLINE static void add(Results* results, const auto* blocks, int count, const Input* inputs,
                         auto step) {
    Results totals[TOKENS];
    EACH(t, TOKENS)
      EACH(v, PANEL_VECTORS) totals[t][v] = results[t][v];
    for (int b = 0; b < count; b++) {
      step();
      Words sums[TOKENS][PANEL_VECTORS];
      EACH(t, TOKENS)
        EACH(v, PANEL_VECTORS) sums[t][v] = all(inputs[t].starts[b]);
      add_block(
          sums, [&](int g, int v) INLINED { return blocks[b].codes(g, v); },
          [&](int t) INLINED { return inputs[t].bytes[b]; });
      EACH(v, PANEL_VECTORS) {
        // `excess` is exact, since a scale has only 11 significant bits.
        const Floats scale = blocks[b].scale(v), excess = scale * -WHOLE;
        EACH(t, TOKENS) {
          const Floats scaled = fused((Floats)sums[t][v], scale, excess);
          totals[t][v] = fused(scaled, all(inputs[t].scales[b]), totals[t][v]);
        }
      }
    }
    EACH(t, TOKENS)
      EACH(v, PANEL_VECTORS) results[t][v] = totals[t][v];
  }

  template <typename Block>
  static void read_row(const Block& block, int v, int element, float* weights) {
    using Code = std::conditional_t<SIGNED_WEIGHTS, int8_t, uint8_t>;
    const float scale = block.scale(v)[element];
    for (int g = 0; g < 8; g++) {
      const uint32_t codes = block.codes(g, v)[element];
      EACH(c, 4) *weights++ = scale * (Code(codes >> 8 * c) - Block::ZERO);
    }
  }

 private:
  template <int TOKENS>
  INLINE static void add_block(Words (&sums)[TOKENS][PANEL_VECTORS], auto codes, auto bytes) {
    if constexpr (!SUMS_IN_HALVES) {
      add_dots<8>(sums, codes, bytes);
    } else {
      // To keep the 16-bit sums from overflowing, eight-bit codes are multiplied as two nibbles,
      // and the sums of five-bit codes are widened after each half block.
      constexpr int PLANES = CODE_BITS == 8 ? 2 : 1, GROUPS = CODE_BITS == 5 ? 4 : 8;
      EACH(plane, PLANES)
        EACH(run, 8 / GROUPS) {
          const auto some_codes = [&](int g, int v) INLINED {
            const Words whole = codes(run * GROUPS + g, v);
            return PLANES == 1 ? whole : whole >> 4 * plane & NIBBLES;
          };
          Words halves[TOKENS][PANEL_VECTORS] = {};
          add_dots<GROUPS>(halves, some_codes,
                           [&](int t) INLINED { return bytes(t) + 4 * run * GROUPS; });
          EACH(t, TOKENS)
            EACH(v, PANEL_VECTORS) {
              sums[t][v] =
                  add_scaled(sums[t][v], halves[t][v], as_factor((1 << 4 * plane) + Ints{}));
            }
        }
    }
  }
};

template <typename Block>
struct LargeKernel {
  using Input = LargeInput;
  static constexpr bool HAS_MINS = Block::ZERO == 0, HAS_FACTORS = Block::FACTOR_COLUMNS != 0;
  // The runs in a part, and the groups in a run. A run is the columns that share one factor.
  static constexpr int RUNS = Block::FACTOR_COLUMNS == 16 ? 2 : 1, GROUPS = 8 / RUNS;
  static constexpr int TILE_TOKENS = std::max(4, tile_tokens(HAS_FACTORS ? 2 : 1));
  template <typename>
  static constexpr auto QUANTIZE = Input::quantize;

  struct Unpacked {
    Words groups[8][8][PANEL_VECTORS], factors[8][RUNS][PANEL_VECTORS];
    Words min_pairs[4][PANEL_VECTORS];
    Floats scales[PANEL_VECTORS], min_scales[PANEL_VECTORS];

    INLINE void fill(const Block& __restrict block) {
      EACH(v, PANEL_VECTORS) {
        for (int pair = 0; pair < 4; pair++)
          EACH(odd, 2) {
            const int part = 2 * pair + odd;
            const auto codes = block.part(pair, odd, v);
            EACH(g, 8) groups[part][g][v] = codes(g);
            if constexpr (HAS_FACTORS)
              EACH(run, RUNS) factors[part][run][v] = factor_of(block, part, run, v);
          }
        scales[v] = block.scale(v);
        if constexpr (HAS_MINS) {
          EACH(i, 4) min_pairs[i][v] = block.mins(i, v);
          min_scales[v] = block.min_scale(v);
        }
      }
    }
    INLINE auto part(int pair, int odd, int v) const {
      return [=, this](int g) INLINED { return groups[2 * pair + odd][g][v]; };
    }
    INLINE Words mins(int i, int v) const { return min_pairs[i][v]; }
    INLINE Floats scale(int v) const { return scales[v]; }
    INLINE Floats min_scale(int v) const { return min_scales[v]; }
  };

  template <int TOKENS>
  INLINE static void add(Results* results, const auto* blocks, int, const Input* inputs,
                         auto step) {
    const auto& block = *blocks;  // A chunk is one block.
    Words scaled[TOKENS][PANEL_VECTORS];
    EACH(t, TOKENS)
      EACH(v, PANEL_VECTORS) scaled[t][v] = Words{};
    const auto add_part = [&](int pair, int odd) INLINED {
      step();
      const int part = 2 * pair + odd;
      EACH(run, RUNS) {
        const auto codes = [&](int g, int v)
                               INLINED { return block.part(pair, odd, v)(run * GROUPS + g); };
        const auto bytes = [&](int t)
                               INLINED { return inputs[t].bytes + 32 * part + 4 * GROUPS * run; };
        if constexpr (HAS_FACTORS) {
          Words sums[TOKENS][PANEL_VECTORS];
          EACH(t, TOKENS)
            EACH(v, PANEL_VECTORS) {
              sums[t][v] = HAS_MINS ? Words{} : all(inputs[t].starts[2 * part + run]);
            }
          add_dots<GROUPS>(sums, codes, bytes);
          EACH(v, PANEL_VECTORS) {
            const Words factor = factor_of(block, part, run, v);
            EACH(t, TOKENS) scaled[t][v] = add_scaled(scaled[t][v], sums[t][v], factor);
          }
        } else {
          add_dots<GROUPS>(scaled, codes, bytes);
        }
      }
    };
    // Unrolled, this loop would not fit in the CPU's cache of decoded instructions.
    if constexpr (std::is_same_v<decltype(block), const Unpacked&>) {
      _Pragma("GCC unroll 1") for (int part = 0; part < 8; part++) add_part(0, part);
    } else {
      _Pragma("GCC unroll 1") for (int pair = 0; pair < 4; pair++) EACH(odd, 2) add_part(pair, odd);
    }
    finish(results, block, inputs, scaled);
  }

  static void read_row(const Block& block, int v, int element, float* weights) {
    const typename Block::Exact& exact = block;
    for (int part = 0; part < 8; part++) {
      float offset = 0;
      if constexpr (HAS_MINS) {
        const uint32_t mins = exact.mins(part / 4 * 2 + part % 2, v)[element];
        offset = exact.min_scale(v)[element] * uint16_t(mins >> part / 2 % 2 * 16);
      }
      for (int g = 0; g < 8; g++) {
        const float scale = exact.scale(v)[element] * exact.factor(part, g / 4, v)[element];
        const uint32_t codes = exact.part(part / 2, part % 2, v)(g)[element];
        EACH(c, 4) *weights++ = scale * (uint8_t(codes >> 8 * c) - Block::ZERO) - offset;
      }
    }
  }

 private:
  INLINE static Words factor_of(const Block& block, int part, int run, int v) {
    return as_factor(block.factor(part, run, v));
  }
  INLINE static Words factor_of(const Unpacked& block, int part, int run, int v) {
    return block.factors[part][run][v];
  }

  template <int TOKENS>
  INLINE static void finish(Results* results, const auto& block, const Input* inputs,
                            const Words (&scaled)[TOKENS][PANEL_VECTORS]) {
    EACH(v, PANEL_VECTORS) {
      const Floats scale = block.scale(v);
      Floats min_scale;
      Words mins[4];
      if constexpr (HAS_MINS) {
        min_scale = block.min_scale(v);
        EACH(i, 4) mins[i] = block.mins(i, v);
      }
      EACH(t, TOKENS) {
        Floats sum = to_floats(scaled[t][v]) * scale;
        if constexpr (HAS_MINS) {
          Words offset = {};
          EACH(i, 4)
            offset = add_pair_dot(offset, mins[i], all(load<uint32_t>(inputs[t].sums + 2 * i)));
          sum = fused(-to_floats(offset), min_scale, sum);
        }
        results[t][v] = fused(sum, all(inputs[t].scale), results[t][v]);
      }
    }
  }
};

}  // namespace
}  // namespace warmlane
