// A graph as we run it: a list of stages, with one of ggml's barriers after each.
//
// A stage is a node that ggml computes, or a function of ours that all threads call. Operations
// that work row by row share a stage: each thread takes some tokens through all of them.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "tensors.h"

namespace warmlane {

struct Thread {
  int index, count;
};

// A tensor that an operation touches.
struct Access {
  const Tensor* tensor;
  bool writes;
  bool by_row;  // The operation's nth row touches only the tensor's nth row.
};

struct RowOperation {
  int64_t rows, width;
  std::vector<Access> accesses;
  std::function<void(int64_t row)> compute;
};

class Program {
 public:
  explicit Program(int threads) : threads(threads), cursors(2 * threads) {}

  void add_node(Tensor* node);
  void add_rows(RowOperation operation);
  // The threads share the jobs from 0 to count(), which is called when the stage runs.
  void add_jobs(std::function<int64_t()> count, std::function<void(int64_t job)> compute);
  // The same, where each shard has jobs of its own, which only its threads take.
  void add_jobs(int shards, std::function<int64_t(int shard)> count,
                std::function<void(int shard, int64_t job)> compute);

  // Memory that lives as long as the program.
  template <typename T, typename... Arguments>
  T& make(Arguments&&... arguments) {
    return *static_cast<T*>(owned.emplace_back(std::make_shared<T>(arguments...)).get());
  }

  // Returns the nodes for ggml to run. Call it before each run.
  std::vector<Tensor*>& start();

  const int threads;

 private:
  using Stage = std::function<void(Thread)>;

  struct alignas(128) Cursor {  // Aligned, so that no two cursors share a cache line.
    std::atomic<int64_t> taken;
  };

  void add_stage(Stage stage);
  bool can_chain(const RowOperation& operation) const;
  void end_chain();

  std::vector<Tensor*> nodes;
  std::deque<Tensor> stage_nodes;
  std::deque<Stage> stages;
  std::vector<std::shared_ptr<void>> owned;

  std::vector<RowOperation> chain;
  int64_t chain_parts = 0;  // Divides the rows of each operation in the chain.
  int64_t chain_elements = 0;

  // Stages of jobs alternate between two sets of cursors. Each clears the set that it is not using.
  std::vector<Cursor> cursors;
  int job_stages = 0;
};

}  // namespace warmlane
