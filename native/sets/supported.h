// The instruction sets that this CPU can run.
#pragma once

#include <vector>

#include "../kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

namespace warmlane {

struct Set {
  const char* name;
  const Kernels* kernels;
};

// Returns the sets, the best first.
inline std::vector<Set> supported_sets() {
  std::vector<Set> sets;
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) sets.push_back({"avx512-vnni", &avx512_vnni});
    sets.push_back({"avx512", &avx512});
  }
  unsigned features, unused;
  if (__get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features & bit_AVXVNNI) {
    sets.push_back({"avx-vnni", &avx_vnni});
  }
  sets.push_back({"avx2", &avx2});
#else
#if defined(__APPLE__)
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
#else
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return sets;
  const bool has_i8mm = getauxval(AT_HWCAP2) & HWCAP2_I8MM;
#endif
  if (has_i8mm) sets.push_back({"i8mm", &i8mm});
  sets.push_back({"dotprod", &dotprod});
#endif
  return sets;
}

}  // namespace warmlane
