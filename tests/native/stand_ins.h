// Plain C++ that behaves like the primitives of an x86 set, saturation and wrapping included. The
// kernels of a set that this machine lacks are tested over these. WIDTH and HALVES say which set.
#pragma once

#include <algorithm>
#include <cmath>

constexpr int ELEMENTS = WIDTH, REGISTERS = 2 * WIDTH;
constexpr bool SUMS_IN_HALVES = HALVES, SIGNED_WEIGHTS = false;

#include "../../native/sets/primitives.h"

namespace warmlane {
namespace {

// Not inlined, or the kernels would take minutes to compile.
template <typename Vector>
[[gnu::noinline]] Vector by_element(auto element) {
  Vector result;
  for (int i = 0; i < ELEMENTS; i++) result[i] = element(i);
  return result;
}

INLINE Floats fused(Floats a, Floats b, Floats c) {
  return by_element<Floats>([=](int i) { return std::fma(a[i], b[i], c[i]); });
}

INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

INLINE Floats widen(const Half* halves) {
  return by_element<Floats>([=](int i) { return float(__builtin_bit_cast(_Float16, halves[i])); });
}

INLINE Floats widen(const int8_t* bytes, Half scale) {
  return by_element<Floats>(
      [=](int i) { return bytes[i] * float(__builtin_bit_cast(_Float16, scale)); });
}

INLINE void narrow(Floats floats, Half* halves) {
  for (int i = 0; i < ELEMENTS; i++) halves[i] = __builtin_bit_cast(Half, _Float16(floats[i]));
}

INLINE void keep_low_bytes(Words words, int8_t* bytes) {
  for (int i = 0; i < ELEMENTS; i++) bytes[i] = words[i];
}

INLINE Words look_up(const uint8_t (&table)[16], Words bytes) {
  return by_element<Words>([&table, bytes](int i) {
    uint32_t word = 0;
    for (int shift = 0; shift < 32; shift += 8)
      word |= uint32_t(table[uint8_t(bytes[i] >> shift)]) << shift;
    return word;
  });
}

[[gnu::noinline]] Words add_dot(Words sums, Words weights, const int8_t* inputs) {
  return by_element<Words>([&](int i) -> uint32_t {
    const auto product = [&](int c) { return uint8_t(weights[i] >> 8 * c) * inputs[c]; };
    const int low = product(0) + product(1), high = product(2) + product(3);
    if (!SUMS_IN_HALVES) return sums[i] + low + high;
    const auto add = [](uint32_t half, int pair) {
      return uint16_t(half + std::clamp(pair, -32768, 32767));
    };
    return add(sums[i], low) | uint32_t(add(sums[i] >> 16, high)) << 16;
  });
}

template <int GROUPS, int TOKENS>
INLINE void add_dots(Words (&sums)[TOKENS][PANEL_VECTORS], auto weights, auto inputs) {
  for (int g = 0; g < GROUPS; g++) {
    for (int v = 0; v < PANEL_VECTORS; v++) {
      for (int t = 0; t < TOKENS; t++)
        sums[t][v] = add_dot(sums[t][v], weights(g, v), inputs(t) + 4 * g);
    }
  }
}

INLINE Words add_pair_dot(Words total, Words a, Words b) {
  return by_element<Words>([=](int i) {
    return total[i] + int16_t(a[i]) * int16_t(b[i]) + int16_t(a[i] >> 16) * int16_t(b[i] >> 16);
  });
}

INLINE Words as_factor(Ints factor) {
  return ((Words)factor & 0xFFFF) * (SUMS_IN_HALVES ? 0x10001 : 1);
}

INLINE Words add_scaled(Words total, Words sum, Words factor) {
  return add_pair_dot(total, sum, factor);
}

}  // namespace
}  // namespace warmlane
