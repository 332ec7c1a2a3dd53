#include "platform.h"

#include <sys/mman.h>

#include <new>

#if defined(__linux__) && !defined(QSPEC_POSIX_ONLY)
#define QSPEC_LINUX
#endif

#if defined(QSPEC_LINUX) && defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(QSPEC_LINUX) && defined(__x86_64__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace qspec::platform {
namespace {

void* map(size_t bytes, int flags) {
  flags |= MAP_PRIVATE | MAP_ANONYMOUS;
  void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  return base;
}

}  // namespace

void* map_zeroed(size_t bytes) {
#ifdef QSPEC_LINUX
  void* base = map(bytes, MAP_NORESERVE);
  madvise(base, bytes, MADV_HUGEPAGE);
  return base;
#else
  return map(bytes, 0);
#endif
}

void unmap(void* base, size_t bytes) { munmap(base, bytes); }

bool has_arm_dot_products() {
#if defined(QSPEC_LINUX) && defined(__aarch64__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__) && defined(__aarch64__)
  return true;  // Every Mac with an Arm processor has them.
#else
  return false;
#endif
}

bool request_amx() {
#if defined(QSPEC_LINUX) && defined(__x86_64__)
  // These are ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which headers before Linux 5.16 lack.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace qspec::platform
