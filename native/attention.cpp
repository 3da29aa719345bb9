// Flash attention for the calls that an engine makes: a few tokens on a long prefix.
//
// Under 64 tokens, ggml reads every KV cell once for each token and query head. Here the queries
// that share a KV head sit in the lanes of vectors, so a cell is read once for up to 24 of them.
// build.cmake compiles this into ggml, whose own kernel keeps every case that is not covered.

#include "ggml-cpu-impl.h"
#include "ggml-impl.h"
#include "ops.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define HAS_LANES

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

namespace {

using Lanes = __m256;
constexpr int LANES = 8;
constexpr int TILE_QUERIES = 3 * LANES;  // The most whose sums stay in AVX2's 16 registers.
constexpr int BLOCK_CELLS = 32;          // So that a block stays in the first-level cache.
constexpr int SCAN_COLUMNS = 128;
constexpr int MAX_HEAD_SIZE = 256;
constexpr int STRIDE = MAX_HEAD_SIZE + 16;  // Rows a power of two apart would evict each other.
constexpr ggml_fp16_t HIDDEN = 0xFC00;      // Minus infinity, in a mask.
constexpr float LOG2_E = M_LOG2E;           // Scores are kept in base 2.

template <typename T>
T* row(const ggml_tensor* t, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
  return (T*)((char*)t->data + i1 * t->nb[1] + i2 * t->nb[2] + i3 * t->nb[3]);
}

// For x up to 0. A result too small to matter is 0, since denormal numbers are slow.
Lanes power_of_two(Lanes x) {
  const Lanes whole = _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  const Lanes y = (x - whole) * float(M_LN2);
  Lanes series = _mm256_set1_ps(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * y + term;
  const __m256i exponent = _mm256_slli_epi32(_mm256_cvtps_epi32(whole + 127.f), 23);
  const Lanes negligible = _mm256_cmp_ps(x, _mm256_set1_ps(-64), _CMP_LT_OQ);
  return _mm256_andnot_ps(negligible, series * _mm256_castsi256_ps(exponent));
}

// The queries of one KV head, in N vectors. Query i is token i / group of head i % group.
// Each has WIDTH lanes: a decode's few queries take two, and so two dimensions at a time.
template <int N, int WIDTH>
class Tile {
 public:
  Tile(ggml_tensor* op, int64_t slice, int64_t kv_head, int64_t first_query, int queries)
      : op(op), slice(slice), kv_head(kv_head), queries(queries) {
    const int64_t group = q->ne[2] / k->ne[2];
    const float scale = ggml_get_op_params_f32(op, 0) * LOG2_E;
    std::memset(query, 0, key_size * sizeof query[0]);
    std::memset(sum, 0, value_size * sizeof sum[0]);
    std::fill_n(highest, N, _mm256_set1_ps(-FLT_MAX));
    for (int i = 0; i < queries; i++) {
      token[i] = (first_query + i) / group;
      head[i] = kv_head * group + (first_query + i) % group;
      mask_of[i] = row<ggml_fp16_t>(mask, token[i], 0, slice % mask->ne[3]);
      const float* source = row<float>(q, token[i], head[i], slice);
      for (int d = 0; d < key_size; d++) lane(query[d / WIDTH], i, d) = source[d] * scale;
    }
  }

  // Returns whether all results are finite.
  bool compute() {
    const int64_t columns = cell_lists ? cell_lists->ne[0] : k->ne[1];
    for (int64_t first = 0; first < columns; first += SCAN_COLUMNS)
      scan(first, std::min<int64_t>(SCAN_COLUMNS, columns - first));
    if (cells) attend_to_block();
    bool finite = true;
    for (int i = 0; i < queries; i++) {
      const float factor = lane(total, i) == 0 ? 0 : 1 / lane(total, i);
      float* result = row<float>(op, head[i], token[i], slice);
      for (int d = 0; d < value_size; d++) {
        result[d] = lane(sum[d / WIDTH], i, d) * factor;
        finite &= std::isfinite(result[d]);
      }
    }
    return finite;
  }

 private:
  static float& lane(Lanes* vectors, int i, int dimension = 0) {
    return ((float*)vectors)[i * WIDTH + dimension % WIDTH];
  }

  // Fills blocks with the cells that any query sees. The others cost only this look at the mask.
  void scan(int64_t first, int columns) {
    ggml_fp16_t seen[SCAN_COLUMNS] = {}, biased[SCAN_COLUMNS] = {};
    for (int i = 0; i < queries; i++) {
      if (i && token[i] == token[i - 1]) continue;
      for (int c = 0; c < columns; c++) {
        seen[c] |= mask_of[i][first + c] ^ HIDDEN;
        biased[c] |= mask_of[i][first + c];
      }
    }
    for (int c = 0; c < columns; c++) {
      const int64_t column = first + c;
      cell[cells] = cell_lists ? row<int32_t>(cell_lists, slice)[column] : column;
      if (!seen[c] || cell[cells] < 0) continue;
      std::fill_n(score[cells], N, Lanes{});
      for (int i = 0; biased[c] && i < queries; i++)
        lane(score[cells], i) = _cvtsh_ss(mask_of[i][column]) * LOG2_E;
      if (++cells == BLOCK_CELLS) attend_to_block();
    }
  }

  void attend_to_block() {
    const int padded = GGML_PAD(cells, 8);  // With copies of a cell, whose scores go unused.
    std::fill(cell + cells, cell + padded, cell[0]);
    std::memset(score + cells, 0, (padded - cells) * sizeof score[0]);
    widen(k, padded);
    multiply<STRIDE, WIDTH>(score, padded, query, key_size / WIDTH);
    for (int n = 0; n < N; n++) weigh(n);
    widen(v, cells);
    multiply<WIDTH, STRIDE>(sum, value_size / WIDTH, score, cells);
    cells = 0;
  }

  void widen(const ggml_tensor* cache, int count) {
    const int64_t size = cache->ne[0], stream = cell_lists ? 0 : slice;
    for (int c = 0; c < count; c++) {
      const __m128i* halves = row<__m128i>(cache, cell[c], kv_head, stream);
      for (int d = 0; d < size; d += LANES)
        _mm256_store_ps(wide + c * STRIDE + d, _mm256_cvtph_ps(_mm_loadu_si128(halves++)));
    }
  }

  // out[i] += the sum over j of wide[i * I_STEP + j * J_STEP] * in[j]. Outs come in eights.
  template <int I_STEP, int J_STEP>
  void multiply(Lanes (*out)[N], int outs, const Lanes (*in)[N], int ins) {
    constexpr int AT_ONCE = N == 1 ? 8 : 4;
    for (int first = 0; first < outs; first += AT_ONCE) {
      Lanes sums[AT_ONCE][N];
      for (int i = 0; i < AT_ONCE; i++)
        for (int n = 0; n < N; n++) sums[i][n] = out[first + i][n];
      for (int j = 0; j < ins; j++)
        for (int i = 0; i < AT_ONCE; i++) {
          const float* at = wide + (first + i) * I_STEP + j * J_STEP;
          const Lanes factor =
              WIDTH == 1 ? _mm256_set1_ps(*at) : (Lanes)_mm256_broadcastq_epi64(_mm_loadu_si64(at));
          for (int n = 0; n < N; n++) sums[i][n] += factor * in[j][n];
        }
      for (int i = 0; i < AT_ONCE; i++)
        for (int n = 0; n < N; n++) out[first + i][n] = sums[i][n];
    }
  }

  // Turns scores into weights relative to the highest so far, and rescales what was summed before.
  void weigh(int n) {
    Lanes now = highest[n];
    for (int c = 0; c < cells; c++) {
      if (WIDTH == 2) score[c][n] += _mm256_permute_ps(score[c][n], _MM_SHUFFLE(2, 3, 0, 1));
      now = _mm256_max_ps(now, score[c][n]);
    }
    const Lanes shrink = power_of_two(highest[n] - now);
    for (int d = 0; d < value_size / WIDTH; d++) sum[d][n] *= shrink;
    Lanes weights = total[n] * shrink;
    for (int c = 0; c < cells; c++) weights += score[c][n] = power_of_two(score[c][n] - now);
    highest[n] = now;
    total[n] = weights;
  }

  const ggml_tensor* const op;
  const ggml_tensor *const q = op->src[0], *const k = op->src[1], *const v = op->src[2];
  const ggml_tensor* const mask = op->src[3];
  const ggml_tensor* const cell_lists = op->src[5];  // If each slice has its own columns.
  const int key_size = k->ne[0], value_size = v->ne[0];
  const int64_t slice, kv_head;

  const int queries;
  int64_t token[TILE_QUERIES], head[TILE_QUERIES];
  const ggml_fp16_t* mask_of[TILE_QUERIES];
  Lanes query[MAX_HEAD_SIZE][N], sum[MAX_HEAD_SIZE][N], highest[N], total[N] = {};

  int cells = 0;
  int64_t cell[BLOCK_CELLS];
  Lanes score[BLOCK_CELLS][N];
  alignas(Lanes) float wide[BLOCK_CELLS * STRIDE];  // The block's keys, and then its values.
};

bool is_covered(const ggml_tensor* op) {
  const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *mask = op->src[3];
  const auto fits = [](const ggml_tensor* cache) {
    return cache->type == GGML_TYPE_F16 && cache->ne[0] % 16 == 0 && cache->ne[0] <= MAX_HEAD_SIZE;
  };
  const bool sinks = op->src[4], alibi = ggml_get_op_params_f32(op, 1) != 0;
  const bool softcap = ggml_get_op_params_f32(op, 2) != 0;
  return q->type == GGML_TYPE_F32 && fits(k) && fits(v) && k->ne[2] == v->ne[2] && mask &&
         mask->ne[2] == 1 && !sinks && !alibi && !softcap;
}

// A lone query shares no cell, and ggml spreads a few queries over many threads better.
bool pays(const ggml_tensor* op, int threads) {
  const ggml_tensor *q = op->src[0], *k = op->src[1];
  return q->ne[1] * q->ne[2] > k->ne[2] && ggml_nrows(q) >= 2 * threads;
}

bool share_most_cells(const ggml_tensor* mask, int64_t slice, int64_t token, int64_t other) {
  const ggml_fp16_t* a = row<ggml_fp16_t>(mask, token, 0, slice % mask->ne[3]);
  const ggml_fp16_t* b = row<ggml_fp16_t>(mask, other, 0, slice % mask->ne[3]);
  int both = 0, either = 0;
  for (int64_t column = 0; column < mask->ne[0]; column++) {
    both += (a[column] != HIDDEN) & (b[column] != HIDDEN);
    either += (a[column] != HIDDEN) | (b[column] != HIDDEN);
  }
  return 2 * both >= either;
}

// Not inlined, or each level of its recursive caller would take a tile's 90 KB of stack.
[[gnu::noinline]] bool compute_tile(ggml_tensor* op, int64_t slice, int64_t kv_head, int64_t first,
                                    int count) {
  if (count <= LANES / 2) return Tile<1, 2>(op, slice, kv_head, first, count).compute();
  if (count <= LANES) return Tile<1, 1>(op, slice, kv_head, first, count).compute();
  if (count <= 2 * LANES) return Tile<2, 1>(op, slice, kv_head, first, count).compute();
  return Tile<3, 1>(op, slice, kv_head, first, count).compute();
}

// Each query of a tile multiplies the cells of all, if only by 0. So tokens are parted where that
// would be wasteful, and where an overflow in one sequence's cell may have spoilt another's result.
void attend_with(ggml_tensor* op, int64_t slice, int64_t kv_head, int64_t first, int64_t end) {
  const int64_t group = op->src[0]->ne[2] / op->src[1]->ne[2], count = end - first;
  const int64_t first_token = first / group, last_token = (end - 1) / group;
  const bool one_token = first_token == last_token;
  const bool together = one_token || count <= LANES / 2 ||
                        share_most_cells(op->src[3], slice, first_token, last_token);
  if (together && (compute_tile(op, slice, kv_head, first, count) || one_token)) return;
  const int64_t middle = (first_token + last_token + 1) / 2 * group;
  attend_with(op, slice, kv_head, first, middle);
  attend_with(op, slice, kv_head, middle, end);
}

void attend(const ggml_compute_params* params, ggml_tensor* op) {
  const ggml_tensor *q = op->src[0], *k = op->src[1];
  const int64_t kv_heads = k->ne[2], queries = q->ne[1] * (q->ne[2] / kv_heads);
  const int64_t tiles = (queries + TILE_QUERIES - 1) / TILE_QUERIES, slices = q->ne[3];
  if (params->ith == 0) ggml_threadpool_chunk_set(params->threadpool, params->nth);
  ggml_barrier(params->threadpool);
  // Neighbouring jobs have one KV head, so they find its cells in the CPU's caches.
  for (int64_t job = params->ith; job < kv_heads * slices * tiles;
       job = ggml_threadpool_chunk_add(params->threadpool, 1)) {
    const int64_t kv_head = job / tiles / slices, slice = job / tiles % slices;
    const int64_t first = job % tiles * TILE_QUERIES;
    attend_with(op, slice, kv_head, first, std::min(first + TILE_QUERIES, queries));
  }
}

}  // namespace
#endif

extern "C" void warmlane_attention(const ggml_compute_params* params, ggml_tensor* op) {
#ifdef HAS_LANES
  if (!params->use_ref && is_covered(op) && pays(op, params->nth)) return attend(params, op);
#endif
  ggml_compute_forward_flash_attn_ext(params, op);
}
