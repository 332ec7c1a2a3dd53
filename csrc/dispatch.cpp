#include "dispatch.h"

#include <stdexcept>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "platform.h"

namespace qspec {

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512bw, kAvx512, kNeon;

#if defined(__x86_64__)
static bool has_avx_vnni() {
#ifdef QSPEC_VNNI_AS_AVX512
  return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl");
#else
  unsigned a = 0, b, c, d;  // Older compilers have no name for it.
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
#endif
}
#endif

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(QSPEC_EVERY_WIDTH)
  extern const Kernels kPortable8, kPortable16;
  found = {&kPortable16, &kPortable8};
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq")) {
    if (__builtin_cpu_supports("avx512vnni")) found.push_back(&kAvx512);
    found.push_back(&kAvx512bw);
  }
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (has_avx_vnni()) found.push_back(&kAvxVnni);
    found.push_back(&kAvx2);
  }
#elif defined(__aarch64__)
  if (platform::has_arm_dot_products()) found.push_back(&kNeon);
#endif
  found.push_back(&kPortable);
  return found;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}

}  // namespace qspec
