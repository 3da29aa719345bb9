// Flash attention. Groups the tokens that see mostly the same cells, and picks each group's kernel.
// A sliding window needs nothing special: the mask hides its old cells, and they are never read.
#pragma once

#include "attention_narrow.h"
#include "attention_wide.h"

namespace warmlane {
namespace {

// With fewer queries, the wide kernel's unused elements cost more than the narrow kernel's sums
// across elements.
constexpr int FEWEST_WIDE_QUERIES = std::max(5, ELEMENTS * 5 / 8);

// Not inlined, or the caller's stack frame would have to hold every kernel's state at once.
template <typename Kernel>
[[gnu::noinline]] bool compute(const Tokens& tokens, auto kv_heads, int first_query, int queries) {
  return Kernel(tokens, kv_heads, first_query, queries).compute();
}

// Returns whether all results are finite.
bool attend_together(const Tokens& tokens, Range kv_heads) {
  bool finite = true;
  for (int first = 0; first < tokens.queries(); first += WIDE_QUERIES) {
    const int count = std::min(+WIDE_QUERIES, tokens.queries() - first);
    const bool narrow = count < FEWEST_WIDE_QUERIES;
    const int heads = narrow ? NARROW_QUERIES / count : 1;
    for (int64_t head = kv_heads.first; head < kv_heads.end; head += heads) {
      const Range some = {head, std::min(head + heads, kv_heads.end)};
      if (narrow && tokens.op.has_q8_cells)
        finite &= compute<NarrowAttention<Q8Cells>>(tokens, some, first, count);
      else if (narrow) finite &= compute<NarrowAttention<HalfCells>>(tokens, some, first, count);
      else if (count <= ELEMENTS) finite &= compute<WideAttention<1>>(tokens, head, first, count);
      else if (count <= 2 * ELEMENTS)
        finite &= compute<WideAttention<2>>(tokens, head, first, count);
      else finite &= compute<WideAttention<3>>(tokens, head, first, count);
    }
  }
  return finite;
}

// Returns the end of the run of tokens, starting at `first`, that are computed together. Each query
// is multiplied with every cell that its run sees, even masked ones. So each token may add one cell
// to the run, as in a prompt, but the run ends when tokens add many more.
int64_t end_of_run(const Tokens& tokens, int64_t first) {
  int surplus = 0;
  for (int64_t token = first + 1; token < tokens.range.end; token++) {
    const MaskBits *before = tokens.bits(token - 1), *now = tokens.bits(token);
    int shared = 0, changed = 0;
    for (int64_t word = 0; word < tokens.op.mask_bits.size[0]; word++) {
      shared += __builtin_popcountll(now[word].seen & before[word].seen);
      changed += __builtin_popcountll(now[word].seen ^ before[word].seen);
    }
    surplus += std::max(0, changed - 2);  // A sliding window also loses a cell.
    if (surplus > shared) return token;
  }
  return tokens.range.end;
}

void attend(const Attention& op, int64_t slice, Range range, Range kv_heads) {
  for (int64_t first = range.first, end; first < range.end; first = end) {
    end = end_of_run({op, slice, range}, first);
    if (attend_together({op, slice, {first, end}}, kv_heads) || end - first == 1) continue;
    // An overflow in one cell may have spoilt the results of tokens that do not see that cell, so
    // compute each token alone.
    for (int64_t t = first; t < end; t++) attend_together({op, slice, {t, t + 1}}, kv_heads);
  }
}

}  // namespace
}  // namespace warmlane
