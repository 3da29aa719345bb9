// The primitives of 64-bit Arm, with its dot products, and with i8mm's matrix products if enabled.
#pragma once

#include <arm_neon.h>

constexpr int ELEMENTS = 4, REGISTERS = 32;
constexpr bool SUMS_IN_HALVES = false, SIGNED_WEIGHTS = true;

#include "primitives.h"

namespace warmlane {
namespace {

INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }

INLINE Floats widen(const Half* halves) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
}

INLINE Floats widen(const int8_t* bytes, Half scale) {
  int8x8_t raw = {};
  std::memcpy(&raw, bytes, ELEMENTS);
  const Floats scales = vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(scale)));
  return (Floats)vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(raw)))) * scales;
}

INLINE void narrow(Floats floats, Half* halves) {
  vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(floats)));
}

INLINE void keep_low_bytes(Words words, int8_t* bytes) {
  const uint8x8_t low = vqtbl1_u8((uint8x16_t)words, vcreate_u8(0x0C080400));
  std::memcpy(bytes, &low, ELEMENTS);
}

INLINE Words look_up(const uint8_t (&table)[16], Words bytes) {
  return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)bytes);
}

#ifdef __ARM_FEATURE_MATMUL_INT8
// Each instruction multiplies two tokens by two rows, eight columns at a time.
template <int GROUPS>
INLINE void add_dots_of_two(Words& first, Words& second, auto weights, const int8_t* first_input,
                            const int8_t* second_input) {
  auto low_rows = (int32x4_t)vzip1q_u64((uint64x2_t)first, (uint64x2_t)second);
  auto high_rows = (int32x4_t)vzip2q_u64((uint64x2_t)first, (uint64x2_t)second);
  EACH(pair, GROUPS / 2) {
    const Words left = weights(2 * pair), right = weights(2 * pair + 1);
    const auto tokens =
        vcombine_s8(vld1_s8(first_input + 8 * pair), vld1_s8(second_input + 8 * pair));
    low_rows = vmmlaq_s32(low_rows, tokens, (int8x16_t)vzip1q_u32(left, right));
    high_rows = vmmlaq_s32(high_rows, tokens, (int8x16_t)vzip2q_u32(left, right));
  }
  first = (Words)vzip1q_u64((uint64x2_t)low_rows, (uint64x2_t)high_rows);
  second = (Words)vzip2q_u64((uint64x2_t)low_rows, (uint64x2_t)high_rows);
}
#endif

template <int GROUPS, int TOKENS>
INLINE void add_dots(Words (&sums)[TOKENS][PANEL_VECTORS], auto weights, auto inputs) {
#ifdef __ARM_FEATURE_MATMUL_INT8
  constexpr int PAIRED = TOKENS / 2 * 2;
  EACH(v, PANEL_VECTORS)
    EACH(pair, PAIRED / 2) {
      const int t = 2 * pair;
      const auto vector = [&](int g) INLINED { return weights(g, v); };
      add_dots_of_two<GROUPS>(sums[t][v], sums[t + 1][v], vector, inputs(t), inputs(t + 1));
    }
#else
  constexpr int PAIRED = 0;
#endif
  EACH(pair, GROUPS / 2)
    EACH(v, PANEL_VECTORS) {
      const auto left = (int8x16_t)weights(2 * pair, v),
                 right = (int8x16_t)weights(2 * pair + 1, v);
      EACH(other, TOKENS - PAIRED) {
        const int t = PAIRED + other;
        const int8x8_t bytes = vld1_s8(inputs(t) + 8 * pair);
        const int32x4_t sum = vdotq_lane_s32((int32x4_t)sums[t][v], left, bytes, 0);
        sums[t][v] = (Words)vdotq_lane_s32(sum, right, bytes, 1);
      }
    }
}

INLINE Words add_pair_dot(Words total, Words a, Words b) {
  const auto x = (int16x8_t)a, y = (int16x8_t)b;
  return total +
         (Words)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

INLINE Words as_factor(Ints factor) { return (Words)factor; }

INLINE Words add_scaled(Words total, Words sum, Words factor) { return total + sum * factor; }

}  // namespace
}  // namespace warmlane
