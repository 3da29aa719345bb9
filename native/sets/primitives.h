// The vector types, and the primitives that an instruction set must define for them. The kernels
// are written once, on top of these.
//
// A set defines these constants before it includes this file:
//   ELEMENTS        how many 32-bit elements a vector has
//   REGISTERS       how many vector registers it has
//   SUMS_IN_HALVES  `add_dots` keeps two 16-bit sums in an element, as x86 without VNNI must:
//                   one for the element's first two bytes and one for its last two. The sum of
//                   each two products saturates at 16 bits.
//   SIGNED_WEIGHTS  `add_dots` takes weights as signed bytes, and not as unsigned ones
#pragma once

#include <cstring>

#include "../kernels.h"

#define INLINE [[gnu::always_inline]] inline
#define INLINED __attribute__((always_inline))
// Sums stay in registers only if the loops over them are unrolled.
#ifndef UNROLLED  // Sanitized builds leave it empty, or they would take minutes.
#define UNROLLED _Pragma("GCC unroll 32")
#endif
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)

namespace warmlane {
namespace {  // Each set compiles its own copy of everything, which the linker must keep apart.

using Floats = float __attribute__((vector_size(4 * ELEMENTS)));
using Ints = int32_t __attribute__((vector_size(4 * ELEMENTS)));
using Words = uint32_t __attribute__((vector_size(4 * ELEMENTS)));

constexpr int PANEL_VECTORS = 2;  // So that each load of a token's bytes serves two products.

// a * b + c, rounded once.
INLINE Floats fused(Floats a, Floats b, Floats c);
INLINE Floats larger(Floats a, Floats b);
INLINE Floats widen(const Half* halves);
INLINE Floats widen(const int8_t* bytes, Half scale);
INLINE void narrow(Floats floats, Half* halves);
INLINE void keep_low_bytes(Words words, int8_t* bytes);

// Replaces each byte, which is under 16, with that entry of `table`.
INLINE Words look_up(const uint8_t (&table)[16], Words bytes);

// For each g under GROUPS, takes the dot product of each element's four bytes in weights(g, v) with
// the four signed bytes at inputs(t) + 4 * g, and adds it to sums[t][v]. GROUPS is even.
template <int GROUPS, int TOKENS>
INLINE void add_dots(Words (&sums)[TOKENS][PANEL_VECTORS], auto weights, auto inputs);

// Adds the products of two pairs of signed 16-bit numbers to each element.
INLINE Words add_pair_dot(Words total, Words a, Words b);

// total + sum * factor, where `sum` is from `add_dots` and fits 16 bits.
INLINE Words as_factor(Ints factor);
INLINE Words add_scaled(Words total, Words sum, Words factor);

}  // namespace
}  // namespace warmlane
