#include "weights.h"

#include <sys/mman.h>

#include <algorithm>
#include <cassert>
#include <memory>
#include <thread>
#include <vector>

namespace warmlane {
namespace {

using ggml::Buffer;
using ggml::BufferType;

constexpr size_t HUGE_PAGE = 2 << 20;
constexpr size_t BYTES_WORTH_A_THREAD = 256 << 10;

// A packed tensor remembers its Product in `extra`, in case the selection changes later.
const Product* product_of(const Tensor* t) {
  if (t->extra) return static_cast<const Product*>(t->extra);
  const bool selected = selection.kernels && selection.weight_types >> int(t->type) & 1;
  return selected ? selection.kernels->product(t->type) : nullptr;
}

void pack(Buffer*, Tensor* t, const void* source, size_t offset, size_t size) {
  assert(offset == 0 && size == t->ne[2] * t->nb[2]);
  const Weights weights(t);
  const int64_t panels = t->ne[2] * weights.panels;
  const int count = std::clamp<size_t>(size / BYTES_WORTH_A_THREAD, 1, selection.packing_threads);
  const auto pack_share = [&](int share) {
    for (int64_t p = panels * share / count; p < panels * (share + 1) / count; p++) {
      const int64_t expert = p / weights.panels, index = p % weights.panels;
      const char* rows =
          static_cast<const char*>(source) + expert * t->nb[2] + index * weights.panel_bytes();
      weights.product.pack(rows, weights.rows_in(index), weights.blocks,
                           weights.panel(expert, index));
    }
  };
  std::vector<std::thread> threads;
  for (int share = 1; share < count; share++) threads.emplace_back(pack_share, share);
  pack_share(0);
  for (std::thread& thread : threads) thread.join();
}

// Every step reads all the weights, and with small pages much of that time goes to page tables.
void prefer_huge_pages([[maybe_unused]] void* base, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  if (std::align(HUGE_PAGE, HUGE_PAGE, base, size))
    madvise(base, size / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
}

Buffer* allocate(BufferType* type, size_t size) {
  BufferType* plain = type->device->get_buffer_type(type->device);
  Buffer* buffer = plain->alloc_buffer(plain, size);
  if (!buffer) return nullptr;
  prefer_huge_pages(buffer->get_base(buffer), size);
  buffer->buft = type;
  buffer->init_tensor = [](Buffer*, Tensor* t) -> ggml::Status {
    t->extra = product_of(t);
    return 0;
  };
  buffer->set_tensor = pack;
  buffer->memset_tensor = buffer->get_tensor = buffer->cpy_tensor = nullptr;
  return buffer;
}

}  // namespace

ggml::BufferType panels_buffer_type = {
    .get_name = [](BufferType*) { return "PANELS"; },
    .alloc_buffer = allocate,
    .get_alignment = [](BufferType*) { return size_t{64}; },
    .get_alloc_size = [](BufferType*, const Tensor* t) -> size_t {
      const Weights weights(t);
      return t->ne[2] * weights.panels * weights.panel_bytes();
    },
};

bool is_in_panels(const Tensor* t) {
  return t && t->buffer && t->buffer->buft == &panels_buffer_type;
}

bool supports_on_panels(const Tensor* node) {
  const Tensor *weights = node->src[0], *inputs = node->src[1];
  if (!is_in_panels(weights) || weights->view_src || weights->ne[3] != 1) return false;
  const Product* product = product_of(weights);
  if (!product || weights->ne[0] % product->block_columns) return false;
  // RWKV 6 declares this matrix as the source of a product, but reshapes it first.
  if (std::strstr(weights->name, "time_mix_w2")) return false;
  switch (node->op) {
    case Op::MUL_MAT: return weights->ne[2] == 1 && has_float_rows(inputs);
    case Op::MUL_MAT_ID:
      return has_float_rows(inputs) && (inputs->ne[1] == 1 || inputs->ne[1] == node->ne[1]);
    // Many models use their token embeddings as their output layer too, and so keep one copy.
    case Op::GET_ROWS:
      return weights->ne[2] == 1 &&
             (weights->extra || !std::strcmp(weights->name, "token_embd.weight"));
    default: return false;
  }
}

Weights::Weights(const Tensor* t)
    : product(*product_of(t)),
      data(static_cast<char*>(t->data)),
      rows(t->ne[1]),
      blocks(t->ne[0] / product.block_columns),
      panels(divide_up(rows, product.panel_rows)) {}

int Weights::rows_in(int64_t index) const {
  return std::min<int64_t>(product.panel_rows, rows - index * product.panel_rows);
}

}  // namespace warmlane
