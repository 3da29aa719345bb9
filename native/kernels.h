// The functions that each instruction set provides. Kernels know nothing of ggml or threads: each
// function computes one piece of work on the calling thread.
#pragma once

#include <cstddef>
#include <cstdint>

namespace warmlane {

using Half = uint16_t;

// Numbered as in GGUF files.
enum class Type : int32_t {
  F32 = 0,
  F16 = 1,
  Q4_0 = 2,
  Q5_0 = 6,
  Q8_0 = 8,
  Q4_K = 12,
  Q5_K = 13,
  Q6_K = 14,
  I32 = 26,
  I64 = 27,
  MXFP4 = 39,
};

// Four axes, the fastest first. The elements along the first axis are adjacent.
struct Array {
  char* data = nullptr;
  int64_t size[4] = {};
  size_t stride[4] = {};  // In bytes.

  template <typename T>
  [[gnu::always_inline]] T* row(int64_t i1, int64_t i2 = 0, int64_t i3 = 0) const {
    return reinterpret_cast<T*>(data + i1 * stride[1] + i2 * stride[2] + i3 * stride[3]);
  }
};

// The most tokens that `multiply` takes at once, so that their sums fit the L1 cache.
constexpr int BATCH_TOKENS = 96;
constexpr int CHUNK_COLUMNS = 256;

// The matrix product for one type of weights. A panel is `panel_rows` whole rows, repacked.
//
// Inputs are quantized activations, ordered by chunk of columns and then by token. So one token's
// chunks lie `stride` bytes apart, and the same chunk of adjacent tokens `input_bytes` apart.
struct Product {
  int panel_rows;
  int block_columns;  // A matrix's width must be a multiple of this.
  int block_bytes;    // The size of one row's block, which packing does not change.
  int input_bytes;

  // Packs `rows` rows from GGUF's layout into a panel. The rest of the panel is filled with zeros.
  void (*pack)(const void* source, int rows, int64_t blocks, void* panel);
  // Quantizes up to one chunk. Types that have the same function can share its output.
  void (*quantize)(const float* activations, int columns, void* input);
  // Writes `rows` results for each token. A token's results do not depend on the other tokens.
  void (*multiply)(const void* panel, int rows, int64_t blocks, const char* inputs, size_t stride,
                   float* const* outputs, int tokens);
  void (*read_row)(const void* panel, int row, int64_t blocks, float* weights);
};

// What one token's mask says about 64 columns, with a bit for each.
struct MaskBits {
  uint64_t seen;   // The mask is not minus infinity.
  uint64_t plain;  // The mask is zero.
};

constexpr int MAX_HEAD_SIZE = 576;
// Head sizes, and the widths of the row kernels' rows, must be multiples of this.
constexpr int WIDTH_MULTIPLE = 16;

struct Attention {
  Array queries;    // float [dimension, token, head, slice]
  Array keys;       // Half or Q8_0 [dimension, cell, KV head, slice or 1]
  Array values;     // Like `keys`.
  Array mask;       // Half [column, token, 1, slice or 1], which is added to the scores.
  Array mask_bits;  // MaskBits [column / 64, token, 1, slice or 1]
  // int32_t [column, slice]: the KV cell of each column. If absent, column i is cell i. The mask
  // hides any column whose cell is negative.
  Array cell_lists;
  Array results;       // float [dimension, head, token, slice]
  const float* sinks;  // If not null: for each head, the score of a cell whose value is zero.
  float scale;
  float score_cap;  // If not 0, scores become cap * tanh(score / cap).
  bool has_q8_cells = false;
};

constexpr int MAX_RANK = 512, RANK_MULTIPLE = 4, LOW_RANK_TOKENS = 4;

// What an adapter adds to one matrix of `rows` by `columns`, which are multiples of WIDTH_MULTIPLE.
struct LowRank {
  const Half* a;  // [column, rank]
  const Half* b;  // [row % WIDTH_MULTIPLE, rank, row / WIDTH_MULTIPLE]
  int64_t rows, columns;
  int rank;
  float scale;
};

struct Range {
  int64_t first, end;
};

struct Kernels {
  const Product* (*product)(Type weights);  // Null if we have no kernel for that type.

  int tile_queries;  // The most efficient number of queries of one KV head for `attend`.
  void (*read_mask)(const Half* mask, int64_t columns, MaskBits* bits);
  void (*attend)(const Attention&, int64_t slice, Range tokens, Range kv_heads);

  // For up to LOW_RANK_TOKENS tokens. A token's results do not depend on the other tokens.
  void (*add_low_rank)(const LowRank&, const float* const* inputs, float* const* outputs,
                       int tokens);

  // The row kernels. `out` may be one of the inputs.
  void (*add)(float* out, const float* a, const float* b, int64_t width);
  void (*scale)(float* out, const float* a, const float* b, int64_t width);
  void (*swiglu)(float* out, const float* gate, const float* up, int64_t width);
  void (*normalize)(float* out, const float* in, int64_t width, float epsilon, bool centers);
  void (*to_halves)(Half* out, const float* in, int64_t width);
  // Rotates pairs of values, for rope. A pair is two neighbours, or two values `width / 2` apart.
  // `turns` holds each pair's cosine and sine, at the same two positions as the pair.
  void (*rotate)(float* out, const float* in, const float* turns, int64_t width, bool neighbours);
};

// sets/set.cpp defines each of these. Only the sets of the target architecture are built.
extern const Kernels avx2, avx_vnni, avx512, avx512_vnni, dotprod, i8mm;

}  // namespace warmlane
