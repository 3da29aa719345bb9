// The buffer type that holds weights as panels. llama.cpp puts each weight into the first type that
// supports its operation, and hands over its bytes while the model loads.
#pragma once

#include "tensors.h"

namespace warmlane {

// Which operations run on our kernels. It applies to models loaded and graphs run from now on.
struct Selection {
  const Kernels* kernels = nullptr;  // Null leaves everything to ggml.
  uint64_t weight_types = 0;         // A bit for each Type.
  bool attention = false;
  int packing_threads = 1;
};

inline Selection selection;

extern ggml::BufferType panels_buffer_type;

bool is_in_panels(const Tensor* t);

// Whether we compute `node`, which has a source in panels. Nothing else can read that source.
bool supports_on_panels(const Tensor* node);

// A matrix in panels, or one for each expert.
struct Weights {
  const Product& product;
  char* data;
  int64_t rows, blocks, panels;

  explicit Weights(const Tensor* t);

  size_t panel_bytes() const { return product.panel_rows * blocks * product.block_bytes; }
  char* panel(int64_t expert, int64_t index) const {
    return data + (expert * panels + index) * panel_bytes();
  }
  int rows_in(int64_t index) const;
};

}  // namespace warmlane
