#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <optional>
#include <string_view>
#include <utility>

namespace warmlane {
namespace {

using ggml::Buffer;
using ggml::BufferType;

decltype(BufferType::alloc_buffer) stock_allocate;

// For each tensor, where each read began and ended.
thread_local std::optional<std::map<const Tensor*, std::map<size_t, size_t>>> survey;

// Gives back the whole pages within the range.
void release(const void* base, size_t begin, size_t end) {
  const uintptr_t page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<uintptr_t>(base);
  const uintptr_t first = (address + begin + page - 1) / page * page;
  const uintptr_t last = (address + end) / page * page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
}

void clear(Buffer* buffer, uint8_t value) {
#ifdef __linux__  // Elsewhere, a page that was given back need not read as zeros.
  if (!value && !madvise(buffer->context, buffer->size, MADV_DONTNEED)) return;
#endif
  std::memset(buffer->context, value, buffer->size);
}

void read(Buffer*, const Tensor* t, void* data, size_t offset, size_t size) {
  if (survey) (*survey)[t][offset] = offset + size;
  else std::memcpy(data, static_cast<char*>(t->data) + offset, size);
}

Buffer* wrap(BufferType* plain, size_t size) {
  Buffer* buffer = (stock_allocate ? stock_allocate : plain->alloc_buffer)(plain, 1);
  if (!buffer) return nullptr;
  buffer->free_buffer(buffer);
  buffer->size = size;
  return buffer;
}

Buffer* allocate(BufferType* plain, size_t size) {
  void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Buffer* buffer = base == MAP_FAILED ? nullptr : wrap(plain, size);
  if (!buffer) return nullptr;
  buffer->context = base;
  buffer->free_buffer = [](Buffer* buffer) { munmap(buffer->context, buffer->size); };
  buffer->clear = clear;
  buffer->get_tensor = read;
  return buffer;
}

}  // namespace

Buffer* empty_buffer(ggml::Device* cpu, size_t size) {
  return wrap(cpu->get_buffer_type(cpu), size);
}

void map_lazily(ggml::Device* cpu, bool on) {
  BufferType* plain = cpu->get_buffer_type(cpu);
  if (!stock_allocate) stock_allocate = plain->alloc_buffer;
  plain->alloc_buffer = on ? allocate : stock_allocate;
}

void begin_survey() { survey.emplace(); }

void release_unread() {
  for (const auto& [t, reads] : *survey) {
    const std::string_view name = t->name;
    if (!name.starts_with("cache_k_l") && !name.starts_with("cache_v_l")) continue;
    size_t unread = 0;
    for (const auto& [begin, end] : reads) release(t->data, std::exchange(unread, end), begin);
    release(t->data, unread, t->ne[1] * t->nb[1]);
  }
  survey.reset();
}

}  // namespace warmlane
