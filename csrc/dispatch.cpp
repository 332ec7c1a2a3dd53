#include "dispatch.h"

#include <stdexcept>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "platform.h"
#include "trial.h"

namespace qspec {

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512bw, kAvx512, kNeon;
extern const LinearKernels kAmxLinear;

#if defined(__x86_64__) && !defined(QSPEC_EVERY_WIDTH)
static bool has_avx_vnni() {
#ifdef QSPEC_VNNI_AS_AVX512
  return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl");
#else
  unsigned a = 0, b, c, d;  // Older compilers have no name for it.
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
#endif
}

static bool may_use_amx() {
#ifdef QSPEC_EMULATED_AMX
  return true;
#else
  constexpr unsigned kTilesAndBytes = 3 << 24;  // AMX-TILE and AMX-INT8.
  unsigned a, b, c, d = 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  return (d & kTilesAndBytes) == kTilesAndBytes && platform::request_amx();
#endif
}

// AMX gives VNNI's bits, so a trial may choose between them. It guards against a hypervisor that
// advertises the unit and runs it wrongly or slowly.
static std::vector<const Kernels*> sets_with_vnni(bool with_amx) {
  if (!with_amx || !may_use_amx()) return {&kAvx512};
  static const Kernels amx = [] {
    Kernels kernels = kAvx512;
    kernels.name = "amx", kernels.linear = kAmxLinear;
    return kernels;
  }();
  static const Trial trial = try_linear(amx, kAvx512);
  if (!trial.same_bits) return {&kAvx512};
  if (trial.faster) return {&amx, &kAvx512};
  return {&kAvx512, &amx};
}
#endif

static std::vector<const Kernels*> find_kernels([[maybe_unused]] bool with_amx) {
  std::vector<const Kernels*> found;
#if defined(QSPEC_EVERY_WIDTH)
  extern const Kernels kPortable8, kPortable16;
  found = {&kPortable16, &kPortable8};
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq")) {
    if (__builtin_cpu_supports("avx512vnni")) found = sets_with_vnni(with_amx);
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

std::vector<const Kernels*> supported_kernels() { return find_kernels(true); }

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : find_kernels(name == "amx"))
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}

}  // namespace qspec
