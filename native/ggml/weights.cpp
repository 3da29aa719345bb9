#include "weights.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cassert>
#include <memory>
#include <thread>
#include <vector>

#include "memory.h"
#include "shards.h"

namespace warmlane {
namespace {

using ggml::Buffer;
using ggml::BufferType;

constexpr size_t HUGE_PAGE = 2 << 20;
constexpr size_t BYTES_WORTH_A_THREAD = 256 << 10;

constexpr size_t ALIGNMENT = 64;

// The `context` of a buffer of panels.
struct Mapping {
  int shards;
  size_t region_bytes;
  bool is_packed = false;
  void* reserved = MAP_FAILED;  // With room to align `base` to a huge page.
  char* base = nullptr;

  size_t bytes() const { return shards * region_bytes; }
  ~Mapping() {
    if (reserved != MAP_FAILED) munmap(reserved, bytes() + HUGE_PAGE);
  }
};

Mapping* mapping_of(const Buffer* buffer) { return static_cast<Mapping*>(buffer->context); }

// A packed tensor remembers its Product in `extra`, in case the selection changes later.
const Product* product_of(const Tensor* t) {
  if (t->extra) return static_cast<const Product*>(t->extra);
  const bool selected = selection.kernels && selection.weight_types >> int(t->type) & 1;
  return selected ? selection.kernels->product(t->type) : nullptr;
}

void pack(Buffer* buffer, Tensor* t, const void* source, size_t offset, size_t size) {
  assert(offset == 0 && size == t->ne[2] * t->nb[2]);
  if (mapping_of(buffer)->is_packed) return;
  const Weights weights(t);
  const size_t most = std::max(1, selection.packing_threads / weights.shards);
  const int shares = std::clamp<size_t>(size / weights.shards / BYTES_WORTH_A_THREAD, 1, most);
  const auto pack_share = [&](int shard, int share) {
    enter_shard(shard);
    const int64_t each = weights.panels_in(shard), panels = t->ne[2] * each;
    for (int64_t p = panels * share / shares; p < panels * (share + 1) / shares; p++) {
      const int64_t expert = p / each, index = shard * weights.shard_panels + p % each;
      const char* rows =
          static_cast<const char*>(source) + expert * t->nb[2] + index * weights.panel_bytes();
      weights.product.pack(rows, weights.rows_in(index), weights.blocks,
                           weights.panel(expert, index));
    }
  };
  const bool helps = weights.shards == 1;  // Or this thread would stay on one shard's CPUs.
  std::vector<std::thread> threads;
  for (int n = helps; n < weights.shards * shares; n++)
    threads.emplace_back(pack_share, n / shares, n % shares);
  if (helps) pack_share(0, 0);
  for (std::thread& thread : threads) thread.join();
}

// Its blocks are taken first, since a write to a mapping cannot report a full disk.
bool map_shared_file(Mapping& mapping) {
  const int file = shared_file.descriptor;
  const size_t offset = shared_file.used_bytes, bytes = mapping.bytes();
  shared_file.used_bytes += bytes;
  mapping.is_packed = shared_file.is_packed;
#ifdef __linux__
  if (!mapping.is_packed && posix_fallocate(file, offset, bytes)) return false;
#else
  if (!mapping.is_packed && ftruncate(file, offset + bytes)) return false;
#endif
  const int access = mapping.is_packed ? PROT_READ : PROT_READ | PROT_WRITE;
  return mmap(mapping.base, bytes, access, MAP_SHARED | MAP_FIXED, file, offset) != MAP_FAILED;
}

bool map(Mapping& mapping) {
  size_t room = mapping.bytes() + HUGE_PAGE;
  void* base = mapping.reserved =
      mmap(nullptr, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return false;
  mapping.base = static_cast<char*>(std::align(HUGE_PAGE, mapping.bytes(), base, room));
  if (shared_file.descriptor >= 0 && !map_shared_file(mapping)) return false;
#ifdef MADV_HUGEPAGE
  // Every step reads all the weights, and with small pages much of that time goes to page tables.
  madvise(mapping.base, mapping.bytes(), MADV_HUGEPAGE);
#endif
  return true;
}

Buffer* allocate(BufferType* type, size_t size) {
  const int shards = shard_cpus.size();
  const size_t region_bytes = divide_up(divide_up(size, shards), HUGE_PAGE) * HUGE_PAGE;
  std::unique_ptr<Mapping> mapping(new Mapping{shards, region_bytes});
  Buffer* buffer = map(*mapping) ? empty_buffer(type->device, size) : nullptr;
  if (!buffer) return nullptr;
  buffer->buft = type;
  buffer->context = mapping.release();
  buffer->free_buffer = [](Buffer* buffer) { delete mapping_of(buffer); };
  buffer->get_base = [](Buffer* buffer) -> void* { return mapping_of(buffer)->base; };
  buffer->init_tensor = [](Buffer*, Tensor* t) -> ggml::Status {
    t->extra = product_of(t);
    return 0;
  };
  buffer->set_tensor = pack;
  buffer->memset_tensor = buffer->cpy_tensor = nullptr;
  buffer->get_tensor = nullptr;
  buffer->clear = nullptr;
  return buffer;
}

}  // namespace

ggml::BufferType panels_buffer_type = {
    .get_name = [](BufferType*) { return "PANELS"; },
    .alloc_buffer = allocate,
    .get_alignment = [](BufferType*) { return ALIGNMENT; },
    .get_alloc_size = [](BufferType*, const Tensor* t) -> size_t {
      const Weights weights(t);
      const size_t part_bytes = t->ne[2] * weights.shard_panels * weights.panel_bytes();
      return weights.shards * divide_up(part_bytes, ALIGNMENT) * ALIGNMENT;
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
      rows(t->ne[1]),
      blocks(t->ne[0] / product.block_columns),
      panels(divide_up(rows, product.panel_rows)),
      shards(shard_cpus.size()) {
  if (t->data && is_in_panels(t)) {  // Before that, only its size is asked for.
    const Mapping& mapping = *mapping_of(t->buffer);
    shards = mapping.shards, region_bytes = mapping.region_bytes;
    data = mapping.base + (static_cast<char*>(t->data) - mapping.base) / shards;
  }
  shard_panels = divide_up(panels, shards);
}

int64_t Weights::panels_in(int shard) const {
  return std::clamp<int64_t>(panels - shard * shard_panels, 0, shard_panels);
}

int Weights::rows_in(int64_t index) const {
  return std::min<int64_t>(product.panel_rows, rows - index * product.panel_rows);
}

}  // namespace warmlane
