// The library's interface, and the hooks that replace five of ggml's function pointers. It calls
// ggml only through such pointers, so it needs llama.cpp neither to compile nor to link.

#include <algorithm>
#include <utility>

#include "../sets/supported.h"
#include "memory.h"
#include "planner.h"
#include "shards.h"

namespace warmlane {
namespace {

using namespace ggml;

Device stock_device;
Registry stock_registry;
std::atomic<decltype(Backend::graph_compute)> stock_graph_compute;
std::vector<BufferType*> extra_buffer_types;  // Ours, then ggml's, then null.

// llama.cpp runs the same graph again while a step's shape stays the same.
struct Planned {
  const Backend* backend = nullptr;
  uint64_t uid = 0;
  bool has_adapters = false;
  std::unique_ptr<Program> program;
};

Program& program_for(const Backend* backend, const Graph* graph) {
  thread_local Planned latest, other;  // A model and its draft model take turns on one thread.
  thread_local std::vector<char> input_memory;
  if (latest.backend != backend) std::swap(latest, other);
  const int threads = backend->context->n_threads;
  if (!graph->uid || graph->uid != latest.uid || threads != latest.program->threads ||
      adaptation.is_active() != latest.has_adapters) {
    latest = {backend, graph->uid, adaptation.is_active(), std::make_unique<Program>(threads)};
    Planner(*latest.program, input_memory).add({graph->nodes, size_t(graph->n_nodes)});
  }
  return *latest.program;
}

Status graph_compute(Backend* backend, Graph* graph) {
  std::vector<Tensor*>& nodes = program_for(backend, graph).start();
  Graph stages = *graph;
  stages.nodes = nodes.data();
  stages.n_nodes = nodes.size();
  return stock_graph_compute.load()(backend, &stages);
}

Backend* init_backend(Device* device, const char* params) {
  Backend* backend = stock_device.init_backend(device, params);
  if (!backend) return nullptr;
  stock_graph_compute = std::exchange(backend->graph_compute, graph_compute);
  backend->graph_optimize = [](Backend*, Graph* graph, void*) { gather_products(*graph); };
  return backend;
}

bool supports_op(Device* device, const Tensor* node) {
  const bool reads_panels = std::any_of(std::begin(node->src), std::end(node->src), is_in_panels);
  return reads_panels ? supports_on_panels(node) : stock_device.supports_op(device, node);
}

bool supports_buffer_type(Device* device, BufferType* type) {
  return type == &panels_buffer_type || stock_device.supports_buft(device, type);
}

constexpr char EXTRA_BUFFER_TYPES[] = "ggml_backend_dev_get_extra_bufts";
BufferType** get_extra_buffer_types(Device*) { return extra_buffer_types.data(); }

void* get_proc_address(Registry* registry, const char* name) {
  if (!std::strcmp(name, EXTRA_BUFFER_TYPES))
    return reinterpret_cast<void*>(get_extra_buffer_types);
  return stock_registry.get_proc_address(registry, name);
}

void install(Device* cpu) {
  stock_device = *cpu;
  stock_registry = *cpu->reg;
  panels_buffer_type.device = cpu;
  extra_buffer_types = {&panels_buffer_type};
  void* stock_types = stock_registry.get_proc_address(cpu->reg, EXTRA_BUFFER_TYPES);
  BufferType** type = reinterpret_cast<decltype(&get_extra_buffer_types)>(stock_types)(cpu);
  do extra_buffer_types.push_back(*type);
  while (*type++);
  cpu->init_backend = init_backend;
  cpu->supports_op = supports_op;
  cpu->supports_buft = supports_buffer_type;
  cpu->reg->get_proc_address = get_proc_address;
}

}  // namespace

#pragma GCC visibility push(default)

// The name of the nth best instruction set that this CPU has, or null after the last.
extern "C" const char* warmlane_set_name(size_t n) {
  const std::vector<Set> sets = supported_sets();
  return n < sets.size() ? sets[n].name : nullptr;
}

// Fills in the Selection. If `set_name` is not a supported set, ggml computes everything.
extern "C" void warmlane_select(Device* cpu, const char* set_name, uint64_t weight_types,
                                bool attention, int packing_threads) {
  selection = {nullptr, weight_types, attention, packing_threads};
  for (const Set& set : supported_sets()) {
    if (!std::strcmp(set.name, set_name)) selection.kernels = set.kernels;
  }
  if (selection.kernels && !panels_buffer_type.device) install(cpu);
}

// Gives the next models that many shards, or gives one shard its CPUs.
extern "C" void warmlane_count_shards(size_t shards) { shard_cpus.assign(shards, {}); }
extern "C" void warmlane_place_shard(size_t shard, const int* cpus, size_t count) {
  shard_cpus.at(shard).assign(cpus, cpus + count);
}

extern "C" void warmlane_share_panels(int descriptor, bool is_packed) {
  shared_file = {descriptor, is_packed};
}

extern "C" void warmlane_map_lazily(Device* cpu, bool on) { map_lazily(cpu, on); }
extern "C" void warmlane_begin_survey() { begin_survey(); }
extern "C" void warmlane_release_unread() { release_unread(); }

extern "C" Adapter* warmlane_new_adapter() { return new Adapter; }
extern "C" void warmlane_free_adapter(Adapter* adapter) { delete adapter; }
extern "C" void warmlane_add_low_rank(Adapter* adapter, const char* matrix, const LowRank* op) {
  (*adapter)[matrix] = *op;
}

extern "C" void warmlane_adapt(const Adapter* const* adapters, const bool* has_logits,
                               size_t tokens) {
  adaptation = Adaptation({adapters, tokens}, has_logits);
}

#pragma GCC visibility pop

}  // namespace warmlane
