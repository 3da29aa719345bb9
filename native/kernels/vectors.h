// Operations on vectors that are built from the primitives.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "../sets/primitives.h"

namespace warmlane {
namespace {

constexpr float LOG2_E = 1.44269504f;

// A float this large has no fraction, so its low bits hold an integer. Adding WHOLE to a float
// rounds it, and adding an integer n to WHOLE_BITS gives the float WHOLE + n with no conversion.
constexpr float WHOLE = 0x1.8p23f;
constexpr uint32_t WHOLE_BITS = 0x4B400000;

template <typename Vector = Floats>
INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

INLINE void store(void* to, auto vector) { std::memcpy(to, &vector, sizeof vector); }

INLINE Floats all(float value) { return value - Floats{}; }
INLINE Words all(uint32_t value) { return value + Words{}; }

INLINE Floats to_floats(Words integers) { return __builtin_convertvector((Ints)integers, Floats); }
INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }

// Element i of the result is element From::element(i) of a and b, laid end to end.
template <typename From, size_t... I>
INLINE Floats shuffle(Floats a, Floats b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, From::element(I)...);
#else
  return __builtin_shuffle(a, b, Ints{From::element(I)...});
#endif
}

template <typename From>
INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<From>(a, b, std::make_index_sequence<ELEMENTS>());
}

template <int FIRST>
struct EverySecond {
  static constexpr int element(int i) { return FIRST + 2 * i; }
};

template <int DISTANCE>
struct Swapped {
  static constexpr int element(int i) { return i ^ DISTANCE; }
};

constexpr auto SUM = [](Floats a, Floats b) INLINED { return a + b; };
constexpr auto MAXIMUM = [](Floats a, Floats b) INLINED { return larger(a, b); };

// Combines a vector's elements into one number.
template <int DISTANCE = ELEMENTS / 2>
INLINE float reduce(auto combine, Floats x) {
  if constexpr (DISTANCE == 0) return x[0];
  else return reduce<DISTANCE / 2>(combine, combine(x, shuffle<Swapped<DISTANCE>>(x, x)));
}

// Element i of the result is reduce(vector(i)), at a fraction of the cost.
template <int COUNT = ELEMENTS>
INLINE Floats reduce_each(auto combine, auto vector, int first = 0) {
  if constexpr (COUNT == 1) {
    return vector(first);
  } else {
    const Floats a = reduce_each<COUNT / 2>(combine, vector, first);
    const Floats b = reduce_each<COUNT / 2>(combine, vector, first + COUNT / 2);
    return combine(shuffle<EverySecond<0>>(a, b), shuffle<EverySecond<1>>(a, b));
  }
}

INLINE void transpose(Floats (&square)[ELEMENTS]) {
  EACH(round, __builtin_ctz(ELEMENTS)) {
    Floats next[ELEMENTS];
    EACH(i, ELEMENTS / 2) {
      next[i] = shuffle<EverySecond<0>>(square[2 * i], square[2 * i + 1]);
      next[i + ELEMENTS / 2] = shuffle<EverySecond<1>>(square[2 * i], square[2 * i + 1]);
    }
    EACH(i, ELEMENTS) square[i] = next[i];
  }
}

// 2^x, for x <= 0. A result too small to matter is 0, since denormal numbers are slow.
INLINE Floats power_of_two(Floats x) {
  const Floats rounded = x + WHOLE, fraction = x - (rounded - WHOLE);
  // ln(2)^n / n!, from n = 6 down.
  constexpr float TERMS[] = {1.5403530e-4f,
                             1.3333558e-3f,
                             9.6181291e-3f,
                             5.5504109e-2f,
                             2.4022651e-1f,
                             6.9314718e-1f,
                             1.f};
  Floats series = all(TERMS[0]);
  EACH(n, 6) series = fused(series, fraction, all(TERMS[n + 1]));
  const Floats result = series * (Floats)(((Words)rounded + 127) << 23);
  return x < -64.f ? Floats{} : result;
}

}  // namespace
}  // namespace warmlane
