// Plans what adapters add to products. A job is one matrix and one tile of tokens.

#include <algorithm>
#include <numeric>

#include "planner.h"

namespace warmlane {
namespace {

void add_row(std::vector<Tile>& tiles, const Adapter* adapter, int row) {
  if (!adapter) return;
  const auto last = std::find_if(tiles.rbegin(), tiles.rend(),
                                 [=](const Tile& tile) { return tile.adapter == adapter; });
  const bool has_room = last != tiles.rend() && last->count < LOW_RANK_TOKENS;
  Tile& tile = has_room ? *last : tiles.emplace_back(Tile{adapter});
  tile.rows[tile.count++] = row;
}

bool multiplies_weights(const Tensor* node) {
  return node->op == Op::MUL_MAT && node->src[0]->op == Op::NONE && has_float_rows(node->src[1]) &&
         std::string_view(node->src[0]->name).ends_with(".weight");
}

}  // namespace

Adaptation::Adaptation(std::span<const Adapter* const> adapters, const bool* has_logits)
    : tokens(adapters.size()) {
  if (tokens == 1) only = adapters[0];
  for (int token = 0, logits = 0; tokens > 1 && token < tokens; token++) {
    add_row(of_tokens, adapters[token], token);
    if (has_logits[token]) add_row(of_logits, adapters[token], logits++);
  }
}

int64_t Adaptation::tiles(int64_t rows) const {
  return only ? divide_up(rows, LOW_RANK_TOKENS) : listed(rows).size();
}

Tile Adaptation::tile(int64_t rows, int64_t index) const {
  if (!only) return listed(rows)[index];
  const int first = index * LOW_RANK_TOKENS;
  Tile tile = {only, std::min<int>(LOW_RANK_TOKENS, rows - first)};
  std::iota(tile.rows, tile.rows + tile.count, first);
  return tile;
}

// `nodes` have just been computed, and have the same inputs.
void Planner::add_adapters(std::span<Tensor*> nodes) {
  if (!kernels || !adaptation.is_active() || !multiplies_weights(nodes[0])) return;
  const int64_t rows = row_count(nodes[0]), matrices = nodes.size();
  const Adaptation* batch = &adaptation;  // That of this thread, and not of those that run jobs.
  const auto compute = [=, nodes = std::vector(nodes.begin(), nodes.end()),
                        kernels = kernels](int64_t job) {
    const Tensor* node = nodes[job % matrices];
    const Tile tile = batch->tile(rows, job / matrices);
    const auto found = tile.adapter->find(std::string_view(node->src[0]->name));
    if (found == tile.adapter->end()) return;
    const float* inputs[LOW_RANK_TOKENS];
    float* outputs[LOW_RANK_TOKENS];
    for (int t = 0; t < tile.count; t++) {
      const RowIndex row(node, tile.rows[t]);
      inputs[t] = row.in(node->src[1]), outputs[t] = row.in(node);
    }
    kernels->add_low_rank(found->second, inputs, outputs, tile.count);
  };
  program.add_jobs([=] { return matrices * batch->tiles(rows); }, compute);
}

}  // namespace warmlane
