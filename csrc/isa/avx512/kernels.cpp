// AVX-512 with VNNI.
#include <immintrin.h>

#include <utility>

#include "../../jobs.h"

namespace qspec {
namespace {

constexpr char kName[] = "avx512";
#include "with_vnni.h"

}  // namespace
extern const Kernels kAvx512 = kernel_set(kDotKernels);
}  // namespace qspec
