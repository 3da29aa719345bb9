// The parts of ggml's internal interface that we use, as they are in the pinned llama.cpp.
//
// An installed llama.cpp lacks these headers. tests/native/test_layouts.py compares each
// declaration with the real one. A struct that only ggml creates may omit its trailing fields, and
// `unused` marks the fields that we skip.
#pragma once

#include "../kernels.h"

namespace warmlane::ggml {

enum class Op : int32_t {
  NONE = 0,
  ADD = 2,
  MUL = 6,
  NORM = 23,
  RMS_NORM = 24,
  MUL_MAT = 28,
  MUL_MAT_ID = 29,
  RESHAPE = 35,
  VIEW = 36,
  PERMUTE = 37,
  TRANSPOSE = 38,
  GET_ROWS = 39,
  SET_ROWS = 41,
  ROPE = 45,
  FLASH_ATTN_EXT = 71,
  CUSTOM = 93,
  GLU = 98,
};

constexpr int32_t FLAG_COMPUTE = 16;
constexpr int32_t GLU_SWIGLU = 2;
constexpr int32_t ROPE_NORMAL = 0, ROPE_VISION = 24;
constexpr int ALL_THREADS = -1;
using Status = int32_t;

struct Buffer;
struct Device;

struct Tensor {
  Type type;
  Buffer* buffer;
  int64_t ne[4];  // Sizes, the fastest axis first.
  size_t nb[4];   // Strides in bytes.
  Op op;
  int32_t op_params[16];
  int32_t flags;
  Tensor* src[10];
  Tensor* view_src;
  size_t view_offs;
  void* data;
  char name[64];
  const void* extra;
  char padding[8];
};

// The `op_params` of Op::CUSTOM.
struct CustomParams {
  void (*fun)(Tensor*, int thread, int threads, void* userdata);
  int n_tasks;
  void* userdata;
};

struct Graph {
  int size, n_nodes, n_leafs;
  Tensor** nodes;
  void* unused[7];
  int32_t order;
  uint64_t uid;  // If not 0, two graphs with the same uid are identical.
};

struct BufferType {
  const char* (*get_name)(BufferType*);
  Buffer* (*alloc_buffer)(BufferType*, size_t);
  void* alloc_buffer_n;
  size_t (*get_alignment)(BufferType*);
  void* get_max_size;
  size_t (*get_alloc_size)(BufferType*, const Tensor*);
  void* get_alloc_size_n;
  void* is_host;
  Device* device;
  void* context;
};

struct Buffer {
  void (*free_buffer)(Buffer*);
  void* (*get_base)(Buffer*);
  Status (*init_tensor)(Buffer*, Tensor*);
  void* memset_tensor;
  void (*set_tensor)(Buffer*, Tensor*, const void* data, size_t offset, size_t size);
  void (*get_tensor)(Buffer*, const Tensor*, void* data, size_t offset, size_t size);
  void* unused_2d[2];
  void* cpy_tensor;
  void (*clear)(Buffer*, uint8_t value);
  void* unused[4];
  BufferType* buft;
  void* context;
  size_t size;
};

struct CpuContext {
  int n_threads;
};

struct Backend {
  void* unused[13];
  Status (*graph_compute)(Backend*, Graph*);
  void* unused_events[2];
  void (*graph_optimize)(Backend*, Graph*, void* params);
  Device* device;
  CpuContext* context;
};

struct Registry {
  int api_version;
  void* unused[3];
  void* (*get_proc_address)(Registry*, const char* name);
};

struct Device {
  void* unused[5];
  Backend* (*init_backend)(Device*, const char* params);
  BufferType* (*get_buffer_type)(Device*);
  void* unused_host[2];
  bool (*supports_op)(Device*, const Tensor*);
  bool (*supports_buft)(Device*, BufferType*);
  void* unused_events[4];
  Registry* reg;
};

}  // namespace warmlane::ggml
