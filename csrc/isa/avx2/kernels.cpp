// AVX2 with FMA and F16C.
#include <immintrin.h>

#include <utility>

#include "../../jobs.h"

namespace qspec {
namespace {

constexpr char kName[] = "avx2";
constexpr int kLanes = 8, kRegisters = 16, kTileRows = 5, kTurnPairs = 4, kTileQueries = 6;
constexpr bool kEightStreams = false;
#include "../../kernels/vectors.h"
#include "shared.h"

QSPEC_INLINE I word_products(I a, I b) { return I(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
QSPEC_INLINE I byte_products(I a, I b) { return I(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
#include "../../kernels/pairs.h"
#include "../../kernels/kernel_set.h"

}  // namespace
extern const Kernels kAvx2 = kernel_set(kDotKernels);
}  // namespace qspec
