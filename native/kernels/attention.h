// Flash attention. Gathers the tokens that see much the same cells, and picks a kernel for them.
// A sliding window needs nothing special: the mask hides its old cells, and they are never read.
#pragma once

#include "attention_narrow.h"
#include "attention_wide.h"

namespace warmlane {
namespace {

// With fewer queries, the wide kernel's empty lanes cost more than the narrow one's sums over
// lanes.
constexpr int FEWEST_WIDE_QUERIES = std::max(5, LANES * 5 / 8);

// Not inlined, or their caller would take the stack that all the kernels need together.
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
      if (narrow) finite &= compute<NarrowAttention>(tokens, some, first, count);
      else if (count <= LANES) finite &= compute<WideAttention<1>>(tokens, head, first, count);
      else if (count <= 2 * LANES) finite &= compute<WideAttention<2>>(tokens, head, first, count);
      else finite &= compute<WideAttention<3>>(tokens, head, first, count);
    }
  }
  return finite;
}

// Where the run of tokens from `first` on ends. Each query multiplies the cells of its whole run,
// if only by 0. So a run may gain a cell with each token, as a prompt does, but not many more.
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
    // An overflow in one token's cell may have spoilt the results of those that do not see it.
    for (int64_t t = first; t < end; t++) attend_together({op, slice, {t, t + 1}}, kv_heads);
  }
}

}  // namespace
}  // namespace warmlane
