#include "dispatch.h"

#include <stdexcept>

#include "platform.h"

namespace qspec {

extern const Kernels kPortable, kAvx2, kAvx512bw, kAvx512, kNeon;

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq")) {
    if (__builtin_cpu_supports("avx512vnni")) found.push_back(&kAvx512);
    found.push_back(&kAvx512bw);
  }
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&kAvx2);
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
