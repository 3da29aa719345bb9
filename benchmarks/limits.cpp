// Measures this machine's limits on THREADS threads, and prints them on one line: bytes read from
// memory a second, and 8-bit multiply-adds a second with the best instructions that it has.

#if defined(__x86_64__)
#include "../native/sets/x86.h"
#else
#include "../native/sets/arm.h"
#endif

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

using namespace warmlane;

constexpr size_t MEMORY_BYTES = size_t{2} << 30;  // Far more than any cache holds.
constexpr int TRIES = 7;

double best_seconds(int threads, auto work) {
  double best = 1e9;
  for (int i = 0; i < TRIES; i++) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (int t = 0; t < threads; t++) pool.emplace_back(work, t);
    for (std::thread& thread : pool) thread.join();
    best = std::min(
        best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

// One core reads faster from several places at once than from one.
template <int STREAMS>
double bytes_per_second(const Words* memory, int threads) {
  const size_t count = MEMORY_BYTES / sizeof(Words) / threads / STREAMS;
  return MEMORY_BYTES / best_seconds(threads, [&](int thread) {
           const Words* own = memory + thread * STREAMS * count;
           Words sum = {};
           for (size_t i = 0; i < count; i++)
             EACH(s, STREAMS) sum += own[s * count + i];
           volatile Words kept [[maybe_unused]] = sum;
         });
}

double multiply_adds_per_second(int threads) {
  constexpr int TOKENS = REGISTERS == 32 ? 8 : 5;  // Enough sums to hide their latency.
  constexpr int GROUPS = 8, ROUNDS = 2'000'000;
  const double count = 4.0 * ELEMENTS * PANEL_VECTORS * TOKENS * GROUPS * ROUNDS * threads;
  return count / best_seconds(threads, [](int) {
           Words sums[TOKENS][PANEL_VECTORS] = {}, weights[PANEL_VECTORS] = {};
           int8_t inputs[TOKENS][4 * GROUPS] = {};
           for (int round = 0; round < ROUNDS; round++) {
             asm volatile("" : : "r"(weights), "r"(inputs) : "memory");  // Forces a reload.
             add_dots<GROUPS>(
                 sums, [&](int, int v) { return weights[v]; }, [&](int t) { return inputs[t]; });
           }
           Words total = {};
           EACH(t, TOKENS)
             EACH(v, PANEL_VECTORS) total += sums[t][v];
           volatile Words kept [[maybe_unused]] = total;
         });
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  auto* memory = static_cast<Words*>(std::aligned_alloc(2 << 20, MEMORY_BYTES));
#ifdef MADV_HUGEPAGE
  madvise(memory, MEMORY_BYTES, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, MEMORY_BYTES);
  const double bandwidth =
      std::max({bytes_per_second<1>(memory, threads), bytes_per_second<2>(memory, threads),
                bytes_per_second<4>(memory, threads), bytes_per_second<8>(memory, threads)});
  std::printf("%g %g\n", bandwidth, multiply_adds_per_second(threads));
}
