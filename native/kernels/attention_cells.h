// What both attention kernels share: finding the cells that tokens see, and converting scores to
// base 2.
#pragma once

#include <cfloat>

#include "vectors.h"

namespace warmlane {
namespace {

constexpr int BLOCK_CELLS = 32;  // So that a block's keys and values stay in the L1 cache.
constexpr Half HIDDEN = 0xFC00;  // Minus infinity.

// How one head of a cell is stored. `read` gives the vector that begins at dimension `d`.
struct HalfCells {
  static constexpr int bytes(int dimensions) { return dimensions * sizeof(Half); }
  INLINE static Floats read(const char* row, int d) {
    return widen(reinterpret_cast<const Half*>(row) + d);
  }
};

struct Q8Cells {
  struct Block {
    Half scale;
    int8_t values[32];
  };

  static constexpr int bytes(unsigned dimensions) { return dimensions * sizeof(Block) / 32; }
  INLINE static Floats read(const char* row, unsigned d) {
    const Block& block = reinterpret_cast<const Block*>(row)[d / 32];
    return widen(block.values + d % 32, block.scale);
  }
};

void read_mask(const Half* mask, int64_t columns, MaskBits* bits) {
  for (int64_t first = 0; first < columns; first += 64, mask += 64) {
    const int count = std::min<int64_t>(64, columns - first);
    MaskBits word = {};
    const bool uniform = !std::memcmp(mask, mask + 1, (count - 1) * sizeof(Half));
    for (int c = 0; c < (uniform ? 1 : count); c++) {
      const uint64_t bit = uniform ? ~0ull >> (64 - count) : 1ull << c;
      word.seen |= mask[c] != HIDDEN ? bit : 0;
      word.plain |= mask[c] == 0 ? bit : 0;
    }
    *bits++ = word;
  }
}

// Adjacent tokens of one slice. `group` query heads share each KV head, and query i of a KV head
// belongs to token i / group and to head i % group of that group.
struct Tokens {
  const Attention& op;
  int64_t slice;
  Range range;
  int group = op.queries.size[2] / op.keys.size[2];

  int queries() const { return (range.end - range.first) * group; }
  int64_t token(int query) const { return range.first + query / group; }
  int64_t head(int64_t kv_head, int query) const { return kv_head * group + query % group; }

  const MaskBits* bits(int64_t token) const {
    return op.mask_bits.row<MaskBits>(token, 0, slice % op.mask.size[3]);
  }
  const Half* mask(int64_t token) const {
    return op.mask.row<Half>(token, 0, slice % op.mask.size[3]);
  }
  const char* cell(const Array& cache, int64_t kv_head, int64_t cell) const {
    return cache.row<char>(cell, kv_head, op.cell_lists.data ? 0 : slice);
  }
  const float* query(int64_t kv_head, int i) const {
    return op.queries.row<float>(token(i), head(kv_head, i), slice);
  }
  float* result(int64_t kv_head, int i) const {
    return op.results.row<float>(head(kv_head, i), token(i), slice);
  }

  // An attention sink is treated as a cell that comes before all others.
  float first_highest(int64_t kv_head, int i) const {
    return op.sinks ? op.sinks[head(kv_head, i)] * LOG2_E : -FLT_MAX;
  }
  float first_total() const { return op.sinks ? 1 : 0; }
};

// Up to BLOCK_CELLS cells, padded with copies of the first.
struct Cells {
  int count;
  uint32_t masked;  // A bit for each cell whose mask is non-zero for at least one token.
  int32_t columns[BLOCK_CELLS], cells[BLOCK_CELLS];
};

// Iterates over the cells that any of the tokens sees. Skipping 64 unseen cells costs only one word
// of mask bits for each token.
class CellScan {
 public:
  explicit CellScan(const Tokens& tokens) : tokens(tokens) {}

  void next(Cells& block) {
    const Attention& op = tokens.op;
    const int32_t* list = op.cell_lists.data ? op.cell_lists.row<int32_t>(tokens.slice) : nullptr;
    int count = 0;
    block.masked = 0;
    while (count < BLOCK_CELLS && (left.seen || advance())) {
      const int bit = __builtin_ctzll(left.seen), column = 64 * word + bit;
      left.seen &= left.seen - 1;
      block.masked |= uint32_t(~left.plain >> bit & 1) << count;
      block.columns[count] = column;
      block.cells[count++] = list ? list[column] : column;
    }
    block.count = count;
    for (int c = count; count && c < BLOCK_CELLS; c++) block.cells[c] = block.cells[0];
  }

 private:
  bool advance() {
    while (!left.seen && word + 1 < tokens.op.mask_bits.size[0]) {
      left = {0, ~0ull};
      word++;
      for (int64_t t = tokens.range.first; t < tokens.range.end; t++) {
        left.seen |= tokens.bits(t)[word].seen;
        left.plain &= tokens.bits(t)[word].plain;
      }
    }
    return left.seen;
  }

  const Tokens& tokens;
  int64_t word = -1;
  MaskBits left = {};
};

// Calls visit(block, next), so that the next block can be prefetched. The last `next` is empty.
INLINE void for_each_block(const Tokens& tokens, auto visit) {
  CellScan scan(tokens);
  Cells blocks[2];
  scan.next(blocks[0]);
  for (int b = 0; blocks[b].count; b ^= 1) {
    scan.next(blocks[b ^ 1]);
    visit(blocks[b], blocks[b ^ 1]);
  }
}

// Scores are kept in base 2. Queries are scaled once, so most scores need no further scaling.
float query_factor(const Attention& op) { return op.scale * LOG2_E; }

INLINE Floats capped(const Attention& op, Floats scores) {
  const Floats small = power_of_two(magnitude(scores) * (-2 / op.score_cap));
  const Floats size = (1.f - small) / (1.f + small) * (op.score_cap * LOG2_E);
  return scores < 0.f ? -size : size;
}

INLINE void prefetch_row(const char* row, int bytes) {
  for (int i = 0; i < bytes; i += 64) __builtin_prefetch(row + i, 0, 2);
}

}  // namespace
}  // namespace warmlane
