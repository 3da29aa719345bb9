// Buffers whose memory we map ourselves, so that only the pages in use are resident.
#pragma once

#include "tensors.h"

namespace warmlane {

// A buffer of ggml's plain type that has no memory yet. Set its `context` and `free_buffer`.
ggml::Buffer* empty_buffer(ggml::Device* cpu, size_t size);

// While this is on, ggml's plain buffers are mapped. Clearing one gives its pages back.
void map_lazily(ggml::Device* cpu, bool on);

// llama.cpp does not tell which KV cells are in use, but saving its state reads just those. Between
// these two calls, this thread's reads of mapped buffers copy nothing and are noted. The second
// call gives back the pages of keys and values that were not read.
void begin_survey();
void release_unread();

}  // namespace warmlane
