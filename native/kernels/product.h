// Multiplies one panel of weights by a batch of tokens.
//
// The panel is read once, a chunk of columns at a time. Each chunk is multiplied by every tile of
// tokens while it is in the L1 cache, and meanwhile the next chunk is fetched from memory.
#pragma once

#include "tiles.h"

namespace warmlane {
namespace {

constexpr int CACHE_LINE = 64;
constexpr int MOST_PACKED_TOKENS = 4;  // With more tokens, unpacking a chunk first is faster.

// The tiles of a chunk share the work of prefetching, so that reads from memory are evenly paced.
struct Prefetch {
  uintptr_t next, end;
  int step_bytes;
};

template <typename Kernel, int TOKENS, typename Source>
[[gnu::noinline]] void add_tile(Results* results, const Source* chunk, int blocks,
                                const typename Kernel::Input* inputs, Prefetch& shared) {
  Prefetch prefetch = shared;
  Kernel::template add<TOKENS>(results, chunk, blocks, inputs, [&]() INLINED {
    for (prefetch.end += prefetch.step_bytes; prefetch.next < prefetch.end;
         prefetch.next += CACHE_LINE) {
      __builtin_prefetch(reinterpret_cast<void*>(prefetch.next));
    }
  });
  shared = prefetch;
}

template <typename Kernel, int FEWEST, int MOST>
INLINE void add_tile_of(int tokens, auto&&... arguments) {
  if (tokens == MOST) add_tile<Kernel, MOST>(arguments...);
  else if constexpr (MOST > FEWEST) add_tile_of<Kernel, FEWEST, MOST - 1>(tokens, arguments...);
}

template <typename Block, typename Kernel>
class Panels {
  using Input = typename Kernel::Input;
  static constexpr int BLOCK_BYTES = sizeof(Block) / PANEL_ROWS;
  static constexpr int CHUNK_BLOCKS = CHUNK_COLUMNS / Block::COLUMNS;
  static constexpr int STEP_BYTES = sizeof(Block) * 32 / Block::COLUMNS;
  static constexpr int LARGEST_TILE = Kernel::TILE_TOKENS;
  static constexpr int SMALLEST_TILE = std::min(MOST_PACKED_TOKENS + 1, (LARGEST_TILE + 1) / 2);

  static void pack(const void* source, int rows, int64_t blocks, void* panel) {
    constexpr uint8_t ZEROS[BLOCK_BYTES] = {};
    for (int64_t b = 0; b < blocks; b++) {
      for (int row = 0; row < PANEL_ROWS; row++) {
        const auto* bytes = static_cast<const uint8_t*>(source);
        static_cast<Block*>(panel)[b].pack(
            row, row < rows ? bytes + (row * blocks + b) * BLOCK_BYTES : ZEROS);
      }
    }
  }

  static void read_row(const void* panel, int row, int64_t blocks, float* weights) {
    for (int64_t b = 0; b < blocks; b++) {
      const Block& block = static_cast<const Block*>(panel)[b];
      Kernel::read_row(block, row / ELEMENTS, row % ELEMENTS, weights + b * Block::COLUMNS);
    }
  }

  static void multiply(const void* panel, int rows, int64_t blocks, const char* inputs,
                       size_t stride, float* const* outputs, int tokens) {
    Results results[BATCH_TOKENS];
    std::memset(results, 0, tokens * sizeof(Results));
    const int tiles = (tokens + LARGEST_TILE - 1) / LARGEST_TILE;
    const auto start = reinterpret_cast<uintptr_t>(panel) + CHUNK_BLOCKS * sizeof(Block);
    Prefetch prefetch = {start, start, (STEP_BYTES + tiles - 1) / tiles};
    for (int64_t first = 0; first < blocks; first += CHUNK_BLOCKS, inputs += stride) {
      const Block* chunk = static_cast<const Block*>(panel) + first;
      const auto* input = reinterpret_cast<const Input*>(inputs);
      const int count = std::min<int64_t>(CHUNK_BLOCKS, blocks - first);
      if (tokens <= MOST_PACKED_TOKENS) {
        add_tile_of<Kernel, 1, MOST_PACKED_TOKENS>(tokens, results, chunk, count, input, prefetch);
        continue;
      }
      typename Kernel::Unpacked unpacked[CHUNK_BLOCKS];
      for (int b = 0; b < count; b++) unpacked[b].fill(chunk[b]);
      for (int tile = 0, t = 0; tile < tiles; tile++) {
        const int size = tokens / tiles + (tile < tokens % tiles);
        // Prefetch the outputs, which lie far apart and would otherwise all miss the cache at once.
        for (int i = t; first + count == blocks && i < t + size; i++) {
          EACH(v, PANEL_VECTORS) __builtin_prefetch(outputs[i] + v * ELEMENTS, 0, 2);
        }
        add_tile_of<Kernel, SMALLEST_TILE, LARGEST_TILE>(size, results + t, &unpacked[0], count,
                                                         input + t, prefetch);
        t += size;
      }
    }
    for (int t = 0; t < tokens; t++) {
      if (rows == PANEL_ROWS)
        EACH(v, PANEL_VECTORS) store(outputs[t] + v * ELEMENTS, results[t][v]);
      else std::memcpy(outputs[t], results[t], rows * sizeof(float));
    }
  }

 public:
  static constexpr Product PRODUCT = {
      .panel_rows = PANEL_ROWS,
      .block_columns = Block::COLUMNS,
      .block_bytes = BLOCK_BYTES,
      .input_bytes = sizeof(Input),
      .pack = pack,
      .quantize = Kernel::template QUANTIZE<Block>,
      .multiply = multiply,
      .read_row = read_row,
  };
};

template <typename Block>
constexpr const Product* SMALL =
    &Panels<Block, SmallKernel<SUMS_IN_HALVES ? Block::CODE_BITS : 8>>::PRODUCT;
template <typename Block>
constexpr const Product* LARGE = &Panels<Block, LargeKernel<Block>>::PRODUCT;

const Product* product_for(Type weights) {
  switch (weights) {
    case Type::F16: return &Panels<F16, FloatKernel>::PRODUCT;
    case Type::Q4_0: return SMALL<Q4_0>;
    case Type::Q5_0: return SMALL<Q5_0>;
    case Type::Q8_0: return SMALL<Q8_0>;
    case Type::MXFP4: return SMALL<MXFP4>;
    case Type::Q4_K:
      return LARGE<std::conditional_t<SUMS_IN_HALVES || SIGNED_WEIGHTS, Q4_K, RoundedQ4_K>>;
    case Type::Q5_K: return LARGE<Q5_K>;
    case Type::Q6_K: return LARGE<Q6_K>;
    default: return nullptr;
  }
}

}  // namespace
}  // namespace warmlane
