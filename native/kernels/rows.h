// The small operations between a model's products, each on one row of floats.
#pragma once

#include "vectors.h"

namespace warmlane {
namespace {

void add(float* out, const float* a, const float* b, int64_t width) {
  for (int64_t i = 0; i < width; i += ELEMENTS) store(out + i, load(a + i) + load(b + i));
}

void scale(float* out, const float* a, const float* b, int64_t width) {
  for (int64_t i = 0; i < width; i += ELEMENTS) store(out + i, load(a + i) * load(b + i));
}

void swiglu(float* out, const float* gate, const float* up, int64_t width) {
  for (int64_t i = 0; i < width; i += ELEMENTS) {
    const Floats x = load(gate + i), small = power_of_two(magnitude(x) * -LOG2_E);
    store(out + i, (x < 0.f ? x * small : x) / (1.f + small) * load(up + i));
  }
}

// Layer normalization if `centers` is true, and RMS normalization otherwise.
void normalize(float* out, const float* in, int64_t width, float epsilon, bool centers) {
  Floats sums = {}, squares = {};
  for (int64_t i = 0; centers && i < width; i += ELEMENTS) sums += load(in + i);
  const float mean = reduce(SUM, sums) / width;
  for (int64_t i = 0; i < width; i += ELEMENTS) {
    const Floats x = load(in + i) - mean;
    squares = fused(x, x, squares);
  }
  const float factor = 1 / sqrtf(reduce(SUM, squares) / width + epsilon);
  for (int64_t i = 0; i < width; i += ELEMENTS) store(out + i, (load(in + i) - mean) * factor);
}

void to_halves(Half* out, const float* in, int64_t width) {
  for (int64_t i = 0; i < width; i += ELEMENTS) narrow(load(in + i), out + i);
}

template <int FIRST>
struct EverySecondTwice {
  static constexpr int element(int i) { return FIRST + i / 2 * 2; }
};

void rotate(float* out, const float* in, const float* turns, int64_t width, bool neighbours) {
  if (neighbours) {
    Floats signs;
    EACH(element, ELEMENTS) signs[element] = element % 2 ? 1 : -1;
    for (int64_t i = 0; i < width; i += ELEMENTS) {
      const Floats x = load(in + i), turn = load(turns + i);
      const Floats cosines = shuffle<EverySecondTwice<0>>(turn, turn);
      const Floats sines = shuffle<EverySecondTwice<1>>(turn, turn) * signs;
      store(out + i, fused(x, cosines, shuffle<Swapped<1>>(x, x) * sines));
    }
    return;
  }
  for (int64_t i = 0, j = width / 2; j < width; i += ELEMENTS, j += ELEMENTS) {
    const Floats x = load(in + i), y = load(in + j);
    const Floats cosines = load(turns + i), sines = load(turns + j);
    store(out + i, fused(x, cosines, -y * sines));
    store(out + j, fused(y, cosines, x * sines));
  }
}

}  // namespace
}  // namespace warmlane
