// Functions that inspect ggml's tensors. A row is the elements along the first axis.
#pragma once

#include <cstring>

#include "layouts.h"

namespace warmlane {

using ggml::Op;
using ggml::Tensor;

inline int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

inline int64_t row_count(const Tensor* t) { return t->ne[1] * t->ne[2] * t->ne[3]; }

inline float float_param(const Tensor* t, int index) {
  float value;
  std::memcpy(&value, t->op_params + index, sizeof value);
  return value;
}

inline bool has_float_rows(const Tensor* t) {
  return t->type == Type::F32 && t->nb[0] == sizeof(float);
}

inline bool has_even_rows(const Tensor* t) {
  return t->nb[1] == t->ne[0] * t->nb[0] && t->nb[2] == t->ne[1] * t->nb[1] &&
         t->nb[3] == t->ne[2] * t->nb[2];
}

inline Array array_of(const Tensor* t) {
  if (!t) return {};
  return {static_cast<char*>(t->data),
          {t->ne[0], t->ne[1], t->ne[2], t->ne[3]},
          {t->nb[0], t->nb[1], t->nb[2], t->nb[3]}};
}

// The coordinates of a tensor's nth row.
struct RowIndex {
  uint32_t i1, i2 = 0, i3 = 0;

  RowIndex(const Tensor* t, uint32_t n) : i1(n) {
    if (n < t->ne[1]) return;
    i1 = n % uint32_t(t->ne[1]), n /= uint32_t(t->ne[1]);
    i2 = n % uint32_t(t->ne[2]), i3 = n / uint32_t(t->ne[2]);
  }

  // The same row of `t`, which is broadcast along any axis where it is smaller.
  template <typename T = float>
  T* in(const Tensor* t) const {
    const auto offset = [t](uint32_t i, int axis) {
      const uint32_t size = t->ne[axis];
      return (i < size ? i : size == 1 ? 0 : i % size) * t->nb[axis];
    };
    return reinterpret_cast<T*>(static_cast<char*>(t->data) + offset(i1, 1) + offset(i2, 2) +
                                offset(i3, 3));
  }
};

}  // namespace warmlane
