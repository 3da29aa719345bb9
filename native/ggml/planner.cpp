#include "planner.h"

#include <algorithm>

namespace warmlane {
namespace {

bool needs_computing(const Tensor* node) {
  const Op op = node->op;
  const bool is_view =
      op == Op::RESHAPE || op == Op::VIEW || op == Op::PERMUTE || op == Op::TRANSPOSE;
  return op != Op::NONE && !is_view && node->flags & ggml::FLAG_COMPUTE && node->ne[0] &&
         row_count(node);
}

}  // namespace

void Planner::add(std::span<Tensor*> all_nodes) {
  std::vector<Tensor*> nodes;
  std::copy_if(all_nodes.begin(), all_nodes.end(), std::back_inserter(nodes), needs_computing);
  for (size_t i = 0, taken; i < nodes.size(); i += taken) {
    Tensor* node = nodes[i];
    taken = 1;
    if (!is_in_panels(node->src[0])) {
      if (!kernels || !(add_attention(node) || add_row_operation(node))) program.add_node(node);
    } else if (node->op == Op::GET_ROWS) {
      add_lookup(node);
    } else {
      taken = add_products(std::span(nodes).subspan(i));
    }
    add_adapters(std::span(nodes).subspan(i, taken));
  }
}

}  // namespace warmlane
