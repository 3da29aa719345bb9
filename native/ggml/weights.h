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

// A file that holds the panels, so that engines share one copy. Buffers lie in it one after
// another.
struct SharedFile {
  int descriptor = -1;     // Without one, panels are in private memory.
  bool is_packed = false;  // Another engine has filled it.
  size_t used_bytes = 0;
};

inline SharedFile shared_file;

extern ggml::BufferType panels_buffer_type;

bool is_in_panels(const Tensor* t);

// Whether we compute `node`, which has a source in panels. Nothing else can read that source.
bool supports_on_panels(const Tensor* node);

// A matrix in panels, or one for each expert.
//
// Its panels are divided among the shards. A buffer has a region for each shard, and a matrix lies
// at the same offset in each:
//
//   region 0: | matrix A, panels 0-3 | matrix B, panels 0-7  | ...
//   region 1: | matrix A, panels 4-7 | matrix B, panels 8-15 | ...
struct Weights {
  const Product& product;
  int64_t rows, blocks, panels;
  int shards;
  int64_t shard_panels;  // The last shards may have fewer.
  char* data = nullptr;
  size_t region_bytes = 0;

  explicit Weights(const Tensor* t);

  size_t panel_bytes() const { return product.panel_rows * blocks * product.block_bytes; }
  char* panel(int64_t expert, int64_t index) const {
    const int64_t shard = index / shard_panels, place = index % shard_panels;
    return data + shard * region_bytes + (expert * shard_panels + place) * panel_bytes();
  }
  int64_t panels_in(int shard) const;
  int rows_in(int64_t index) const;
};

}  // namespace warmlane
