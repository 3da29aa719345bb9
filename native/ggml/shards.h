// A shard is one NUMA node's part of each matrix, and the threads that alone read it.
//
// Those threads run on the node's CPUs, and so do the ones that pack the shard. Linux puts a page
// on the node that first writes it, so no memory policy is needed.
#pragma once

#include <sched.h>

#include <vector>

namespace warmlane {

// The CPUs of each shard. Change them only while no model loads and no graph runs.
inline std::vector<std::vector<int>> shard_cpus(1);

inline int shard_of(int thread, int threads, int shards) { return thread * shards / threads; }

inline int first_thread(int shard, int threads, int shards) {
  return (shard * threads + shards - 1) / shards;
}

// Moves the calling thread to the shard's CPUs, if it has any.
inline void enter_shard([[maybe_unused]] size_t shard) {
#ifdef __linux__
  thread_local std::vector<int> own_cpus;
  if (shard >= shard_cpus.size() || shard_cpus[shard].empty() || own_cpus == shard_cpus[shard])
    return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : own_cpus = shard_cpus[shard]) CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);
#endif
}

}  // namespace warmlane
