// The library's interface, and the hooks that replace five of ggml's function pointers. It calls
// ggml only through such pointers, so it needs llama.cpp neither to compile nor to link.

#include <algorithm>
#include <optional>
#include <utility>

#include "../sets/supported.h"
#include "planner.h"

namespace warmlane {
namespace {

using namespace ggml;

Device stock_device;
Registry stock_registry;
std::atomic<decltype(Backend::graph_compute)> stock_graph_compute;
std::vector<BufferType*> extra_buffer_types;  // Ours, then ggml's, then null.

Status graph_compute(Backend* backend, Graph* graph) {
  // llama.cpp runs the same graph again while a step's shape stays the same.
  thread_local std::optional<Program> program;
  thread_local uint64_t planned_uid = 0;
  thread_local std::vector<char> input_memory;
  const int threads = backend->context->n_threads;
  if (!graph->uid || graph->uid != planned_uid || threads != program->threads) {
    Planner(program.emplace(threads), input_memory).add({graph->nodes, size_t(graph->n_nodes)});
    planned_uid = graph->uid;
  }
  std::vector<Tensor*>& nodes = program->start();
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

#pragma GCC visibility pop

}  // namespace warmlane
