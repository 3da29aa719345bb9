#include "program.h"

#include <numeric>

#include "shards.h"

namespace warmlane {
namespace {

// Up to this many elements, one thread is about as fast as several threads plus a barrier.
constexpr int64_t FEW_ELEMENTS = 32 * 1024;

const char* begin_of(const Tensor* t) { return static_cast<const char*>(t->data); }

const char* end_of(const Tensor* t) {
  size_t bytes = t->nb[0];
  for (int axis = 0; axis < 4; axis++) bytes += (t->ne[axis] - 1) * t->nb[axis];
  return begin_of(t) + bytes;
}

// Whether one thread's part could touch what another thread's part writes. ggml reuses memory, so
// tensors may overlap that have nothing else to do with each other.
bool collide(const Access& a, const Access& b) {
  const Tensor *x = a.tensor, *y = b.tensor;
  if (!(a.writes || b.writes) || end_of(x) <= begin_of(y) || end_of(y) <= begin_of(x)) return false;
  const bool same_bytes = begin_of(x) == begin_of(y) && end_of(x) == end_of(y);
  return !(same_bytes && a.by_row && b.by_row && has_even_rows(x) && has_even_rows(y));
}

}  // namespace

void Program::add_node(Tensor* node) {
  end_chain();
  nodes.push_back(node);
}

void Program::add_rows(RowOperation operation) {
  if (!can_chain(operation)) end_chain();
  chain_parts = std::gcd(chain_parts, operation.rows);
  chain_elements += operation.rows * operation.width;
  chain.push_back(std::move(operation));
}

void Program::add_jobs(std::function<int64_t()> count, std::function<void(int64_t)> compute) {
  add_jobs(1, [=](int) { return count(); }, [=](int, int64_t job) { compute(job); });
}

// Each thread has a range of adjacent jobs, which lets it prefetch. When it has finished them, it
// takes jobs from a few other threads of its shard.
void Program::add_jobs(int shards, std::function<int64_t(int)> count,
                       std::function<void(int, int64_t)> compute) {
  end_chain();
  Cursor* ours = &cursors[job_stages % 2 * threads];
  Cursor* others = &cursors[++job_stages % 2 * threads];
  add_stage([=, count = std::move(count), compute = std::move(compute)](Thread thread) {
    others[thread.index].taken.store(0, std::memory_order_relaxed);
    if (thread.count < shards) {
      for (int shard = thread.index; shard < shards; shard += thread.count) {
        for (int64_t job = 0, jobs = count(shard); job < jobs; job++) compute(shard, job);
      }
      return;
    }
    const int shard = shard_of(thread.index, thread.count, shards);
    const int leader = first_thread(shard, thread.count, shards);
    const int members = first_thread(shard + 1, thread.count, shards) - leader;
    if (shards > 1) enter_shard(shard);
    const int64_t jobs = count(shard);
    for (int distance = 0; distance < members; distance = std::max(1, 2 * distance)) {
      const int owner = (thread.index - leader + distance) % members;
      const int64_t first = jobs * owner / members, end = jobs * (owner + 1) / members;
      const auto take = [&] {
        return first + ours[leader + owner].taken.fetch_add(1, std::memory_order_relaxed);
      };
      for (int64_t job = take(); job < end; job = take()) compute(shard, job);
    }
  });
}

std::vector<Tensor*>& Program::start() {
  end_chain();
  for (Cursor& cursor : cursors) cursor.taken = 0;
  return nodes;
}

void Program::add_stage(Stage stage) {
  const auto run = [](Tensor*, int index, int count, void* stage) {
    (*static_cast<Stage*>(stage))({index, count});
  };
  const ggml::CustomParams params = {run, ggml::ALL_THREADS,
                                     &stages.emplace_back(std::move(stage))};
  Tensor& node = stage_nodes.emplace_back();
  std::fill_n(node.ne, 4, 1);  // ggml skips an empty node.
  node.op = Op::CUSTOM;
  node.flags = ggml::FLAG_COMPUTE;
  std::memcpy(node.op_params, &params, sizeof params);
  nodes.push_back(&node);
}

bool Program::can_chain(const RowOperation& operation) const {
  const int64_t parts = std::gcd(chain_parts, operation.rows);
  const bool idles_threads = parts < threads && parts < std::max(chain_parts, operation.rows);
  if (idles_threads && chain_elements + operation.rows * operation.width > FEW_ELEMENTS)
    return false;
  if (parts == 1) return true;  // One thread then does everything, in the graph's order.
  for (const RowOperation& earlier : chain) {
    for (const Access& a : earlier.accesses) {
      for (const Access& b : operation.accesses) {
        if (collide(a, b)) return false;
      }
    }
  }
  return true;
}

void Program::end_chain() {
  if (chain.empty()) return;
  add_stage([chain = std::move(chain), parts = chain_parts](Thread thread) {
    const int64_t end = parts * (thread.index + 1) / thread.count;
    for (int64_t part = parts * thread.index / thread.count; part < end; part++) {
      for (const RowOperation& operation : chain) {
        const int64_t rows = operation.rows / parts;
        for (int64_t row = part * rows; row < (part + 1) * rows; row++) operation.compute(row);
      }
    }
  });
  chain.clear();
  chain_parts = chain_elements = 0;
}

}  // namespace warmlane
