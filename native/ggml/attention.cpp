// Plans flash attention. A job is a tile of one slice's tokens, for some of the KV heads.

#include <algorithm>

#include "planner.h"

namespace warmlane {
namespace {

constexpr int JOBS_PER_THREAD = 4;  // Tiles differ in cost, so each thread needs several jobs.
constexpr int PROMPT_TILES = 4;     // From this many on, a job has one head, to keep it in cache.

bool is_covered(const Tensor* node) {
  const Tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
  const auto fits = [&](const Tensor* cache) {
    const bool is_halves = cache->type == Type::F16 && cache->nb[0] == sizeof(Half);
    return (is_halves || cache->type == Type::Q8_0) && cache->type == k->type &&
           cache->ne[0] % WIDTH_MULTIPLE == 0 && cache->ne[0] <= MAX_HEAD_SIZE &&
           cache->ne[2] == k->ne[2] && (node->src[5] || cache->ne[3] == q->ne[3]);
  };
  const bool alibi = float_param(node, 1) != 0;
  return has_float_rows(q) && fits(k) && fits(v) && mask && mask->ne[2] == 1 && !alibi;
}

}  // namespace

Array Planner::bits_of(const Tensor* mask) {
  Array& bits = mask_bits[mask];
  if (bits.data) return bits;
  const int64_t words = divide_up(mask->ne[0], 64);
  MaskBits* data = program.make<std::vector<MaskBits>>(words * row_count(mask)).data();
  const auto compute = [=, kernels = kernels](int64_t row) {
    kernels->read_mask(RowIndex(mask, row).in<Half>(mask), mask->ne[0], data + row * words);
  };
  program.add_rows({row_count(mask), words, {{mask, false, true}}, compute});
  const size_t row_bytes = words * sizeof(MaskBits);
  return bits = {reinterpret_cast<char*>(data),
                 {words, mask->ne[1], 1, mask->ne[3]},
                 {sizeof(MaskBits), row_bytes, 0, mask->ne[1] * row_bytes}};
}

bool Planner::add_attention(Tensor* node) {
  if (node->op != Op::FLASH_ATTN_EXT || !selection.attention || !is_covered(node)) return false;
  const Tensor *q = node->src[0], *k = node->src[1], *sinks = node->src[4];
  const int64_t tokens = q->ne[1], slices = q->ne[3], kv_heads = k->ne[2];
  // ggml divides one token's cells among the threads, which is faster if our jobs would leave most
  // threads idle. It does that only for F16 cells.
  if (k->type == Type::F16 && 4 * tokens * slices * kv_heads <= program.threads) return false;

  const int64_t most_tokens = std::max<int64_t>(1, kernels->tile_queries * kv_heads / q->ne[2]);
  const int64_t fair_tokens = divide_up(tokens, divide_up(program.threads, slices * kv_heads));
  const int64_t tile_tokens = std::min(most_tokens, fair_tokens);
  const int64_t tiles = divide_up(tokens, tile_tokens);
  const int64_t wanted_jobs = program.threads * (tokens == 1 ? 1 : JOBS_PER_THREAD);
  const int64_t shares =
      tiles >= PROMPT_TILES ? kv_heads : std::min(kv_heads, divide_up(wanted_jobs, tiles * slices));

  const Attention& op = program.make<Attention>() = {
      .queries = array_of(q),
      .keys = array_of(k),
      .values = array_of(node->src[2]),
      .mask = array_of(node->src[3]),
      .mask_bits = bits_of(node->src[3]),
      .cell_lists = array_of(node->src[5]),
      .results = array_of(node),
      .sinks = sinks ? static_cast<float*>(sinks->data) : nullptr,
      .scale = float_param(node, 0),
      .score_cap = float_param(node, 2),
      .has_q8_cells = k->type == Type::Q8_0,
  };
  const auto compute = [=, &op, kernels = kernels](int64_t job) {
    const int64_t share = job / tiles / slices, slice = job / tiles % slices,
                  first = job % tiles * tile_tokens;
    kernels->attend(op, slice, {first, std::min(first + tile_tokens, tokens)},
                    {kv_heads * share / shares, kv_heads * (share + 1) / shares});
  };
  program.add_jobs([=] { return shares * slices * tiles; }, compute);
  return true;
}

}  // namespace warmlane
