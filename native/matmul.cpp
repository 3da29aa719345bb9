// Multiplies F16 weights by many tokens, which is most of an embedding model's work.
//
// ggml widens each weight to F32 again for every three tokens. Here a panel of rows is widened
// once for all of them. ggml's own kernel keeps every other case, and AVX-512, where it is wider.

#include "ggml-cpu-impl.h"
#include "llamafile/sgemm.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(__AVX512F__)
#define HAS_LANES

#include <algorithm>

namespace {

constexpr int PANEL_ROWS = 16;  // Two vectors, whose sums for six tokens take 12 of 16 registers.
constexpr int TOKENS_AT_ONCE = 6;
constexpr int PANEL_COLUMNS = 384;  // So that a panel stays in the first-level cache.
constexpr int FEWEST_TOKENS = 24;   // For fewer, making a panel costs as much as it saves.
constexpr int64_t MOST_WEIGHTS = 4096 * 1024;  // Larger matrices wait for memory, and gain nothing.

using Panel = float[PANEL_COLUMNS][PANEL_ROWS];

void widen(Panel panel, const ggml_fp16_t* weights, int64_t stride, int columns) {
  for (int r = 0; r < PANEL_ROWS; r += 4)
    for (int c = 0; c < columns; c += 4) {
      __m128 square[4];
      for (int i = 0; i < 4; i++)
        square[i] = _mm_cvtph_ps(_mm_loadu_si64(weights + (r + i) * stride + c));
      _MM_TRANSPOSE4_PS(square[0], square[1], square[2], square[3]);
      for (int i = 0; i < 4; i++) _mm_store_ps(panel[c + i] + r, square[i]);
    }
}

// Repeating the last token fills a group. That is safe: all sums are read before any is written.
void multiply(const Panel panel, int columns, const float** in, float** out, bool adds) {
  __m256 sums[TOKENS_AT_ONCE][2];
  for (int t = 0; t < TOKENS_AT_ONCE; t++)
    for (int h = 0; h < 2; h++) sums[t][h] = adds ? _mm256_loadu_ps(out[t] + 8 * h) : __m256{};
  for (int c = 0; c < columns; c++)
    for (int t = 0; t < TOKENS_AT_ONCE; t++)
      for (int h = 0; h < 2; h++) sums[t][h] += in[t][c] * _mm256_load_ps(panel[c] + 8 * h);
  for (int t = 0; t < TOKENS_AT_ONCE; t++)
    for (int h = 0; h < 2; h++) _mm256_storeu_ps(out[t] + 8 * h, sums[t][h]);
}

void multiply_rows(const ggml_fp16_t* weights, int64_t weight_stride, int64_t width,
                   const float* in, int64_t in_stride, float* out, int64_t out_stride,
                   int64_t tokens) {
  alignas(64) Panel panel;
  for (int64_t column = 0; column < width; column += PANEL_COLUMNS) {
    const int columns = std::min<int64_t>(PANEL_COLUMNS, width - column);
    widen(panel, weights + column, weight_stride, columns);
    for (int64_t first = 0; first < tokens; first += TOKENS_AT_ONCE) {
      const float* ins[TOKENS_AT_ONCE];
      float* outs[TOKENS_AT_ONCE];
      for (int t = 0; t < TOKENS_AT_ONCE; t++) {
        const int64_t token = std::min(first + t, tokens - 1);
        ins[t] = in + token * in_stride + column;
        outs[t] = out + token * out_stride;
      }
      multiply(panel, columns, ins, outs, column > 0);
    }
  }
}

}  // namespace
#endif

extern "C" bool warmlane_matmul(const ggml_compute_params* params, int64_t rows, int64_t tokens,
                                int64_t width, const void* weights, int64_t weight_stride,
                                const void* in, int64_t in_stride, void* out, int64_t out_stride,
                                int weight_type, int in_type, int out_type) {
#ifdef HAS_LANES
  const int64_t panels = rows / PANEL_ROWS;
  if (weight_type == GGML_TYPE_F16 && in_type == GGML_TYPE_F32 && out_type == GGML_TYPE_F32 &&
      rows % PANEL_ROWS == 0 && width % 4 == 0 && tokens >= FEWEST_TOKENS &&
      rows * width <= MOST_WEIGHTS && panels >= params->nth) {
    const int64_t end = panels * (params->ith + 1) / params->nth * PANEL_ROWS;
    for (int64_t r = panels * params->ith / params->nth * PANEL_ROWS; r < end; r += PANEL_ROWS)
      multiply_rows((const ggml_fp16_t*)weights + r * weight_stride, weight_stride, width,
                    (const float*)in, in_stride, (float*)out + r, out_stride, tokens);
    return true;
  }
#endif
  return llamafile_sgemm(params, rows, tokens, width, weights, weight_stride, in, in_stride, out,
                         out_stride, weight_type, in_type, out_type);
}
