// The primitives of x86, whose sets differ only in their width and in whether they have VNNI.
#pragma once

#include <immintrin.h>

#ifdef __AVX512BW__
#define SIMD(name) _mm512_##name
using Raw = __m512i;
using RawHalves = __m256i;
constexpr int ELEMENTS = 16, REGISTERS = 32;
#else
#define SIMD(name) _mm256_##name
using Raw = __m256i;
using RawHalves = __m128i;
constexpr int ELEMENTS = 8, REGISTERS = 16;
#endif

// In assembly, because GCC copies the sum to another register and back around each intrinsic.
// Volatile, so that the instructions stay in an order that needs few registers.
#if defined(__AVX512VNNI__)
#define VNNI(name, sum, a, b) asm volatile(name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(__AVXVNNI__)
#define VNNI(name, sum, a, b) \
  asm volatile("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

#ifdef VNNI
constexpr bool SUMS_IN_HALVES = false;
#else
constexpr bool SUMS_IN_HALVES = true;
#endif
constexpr bool SIGNED_WEIGHTS = false;

#include "primitives.h"

namespace warmlane {
namespace {

INLINE Floats fused(Floats a, Floats b, Floats c) { return SIMD(fmadd_ps)(a, b, c); }

INLINE Floats larger(Floats a, Floats b) { return SIMD(max_ps)(a, b); }

INLINE Floats widen(const Half* halves) {
  RawHalves raw;
  std::memcpy(&raw, halves, sizeof raw);
  return SIMD(cvtph_ps)(raw);
}

INLINE Floats widen(const int8_t* bytes, Half scale) {
  __m128i raw = {};
  std::memcpy(&raw, bytes, ELEMENTS);
  return (Floats)SIMD(cvtepi32_ps)(SIMD(cvtepi8_epi32)(raw)) * _cvtsh_ss(scale);
}

INLINE void narrow(Floats floats, Half* halves) {
  const RawHalves raw = SIMD(cvtps_ph)(floats, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(halves, &raw, sizeof raw);
}

INLINE void keep_low_bytes(Words words, int8_t* bytes) {
#ifdef __AVX512BW__
  const __m128i low = _mm512_cvtepi32_epi8((Raw)words);
#else
  const Raw fours = _mm256_shuffle_epi8((Raw)words, _mm256_set1_epi32(0x0C080400));
  const __m128i low =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1));
#endif
  std::memcpy(bytes, &low, ELEMENTS);
}

INLINE Words look_up(const uint8_t (&table)[16], Words bytes) {
  uint32_t words[4];
  std::memcpy(words, table, sizeof words);
  Words tables;
  EACH(element, ELEMENTS) tables[element] = words[element % 4];
  return (Words)SIMD(shuffle_epi8)((Raw)tables, (Raw)bytes);
}

INLINE Words add_dot(Words sum, Words weights, Raw inputs) {
#ifdef VNNI
  VNNI("vpdpbusd", sum, weights, inputs);
#else
  sum = (Words)SIMD(add_epi16)((Raw)sum, SIMD(maddubs_epi16)((Raw)weights, inputs));
  asm volatile("" : "+v"(sum));  // Otherwise GCC multiplies first, and runs out of registers.
#endif
  return sum;
}

template <int GROUPS, int TOKENS>
INLINE void add_dots(Words (&sums)[TOKENS][PANEL_VECTORS], auto weights, auto inputs) {
  EACH(g, GROUPS) {
    Words group[PANEL_VECTORS];
    EACH(v, PANEL_VECTORS) group[v] = weights(g, v);
    EACH(t, TOKENS) {
      int32_t bytes;
      std::memcpy(&bytes, inputs(t) + 4 * g, sizeof bytes);
      EACH(v, PANEL_VECTORS) sums[t][v] = add_dot(sums[t][v], group[v], SIMD(set1_epi32)(bytes));
    }
  }
}

INLINE Words add_pair_dot(Words total, Words a, Words b) {
#ifdef VNNI
  VNNI("vpdpwssd", total, a, b);
  return total;
#else
  return total + (Words)SIMD(madd_epi16)((Raw)a, (Raw)b);
#endif
}

INLINE Words as_factor(Ints factor) {
  const Words low = (Words)factor & 0xFFFF;
  return SUMS_IN_HALVES ? low | low << 16 : low;
}

INLINE Words add_scaled(Words total, Words sum, Words factor) {
  return add_pair_dot(total, sum, factor);
}

}  // namespace
}  // namespace warmlane
