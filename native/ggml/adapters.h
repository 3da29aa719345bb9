// LoRA adapters. llama.cpp would apply one to a whole batch. Here each token has its own, so that
// tokens of different adapters share one reading of the base's weights.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "tensors.h"

namespace warmlane {

// By the name of the base's matrix. The caller owns the values.
using Adapter = std::map<std::string, LowRank, std::less<>>;

// Rows of a product that have the same adapter.
struct Tile {
  const Adapter* adapter;
  int count;
  int rows[LOW_RANK_TOKENS];
};

// The adapters of the batch that this thread is about to run.
class Adaptation {
 public:
  // A batch of `adapters.size()` tokens, each with its adapter or null, must run as one graph and
  // in order. One adapter alone applies to every token, however the batch is split.
  Adaptation(std::span<const Adapter* const> adapters = {}, const bool* has_logits = nullptr);

  bool is_active() const { return only || !of_tokens.empty(); }
  int64_t tiles(int64_t rows) const;
  Tile tile(int64_t rows, int64_t index) const;

 private:
  // From some point on, a graph computes only the tokens that need logits.
  const std::vector<Tile>& listed(int64_t rows) const {
    return rows == tokens ? of_tokens : of_logits;
  }

  const Adapter* only = nullptr;
  int64_t tokens;
  std::vector<Tile> of_tokens, of_logits;
};

inline thread_local Adaptation adaptation;

}  // namespace warmlane
