// AVX2 with FMA and F16C.
#include <immintrin.h>

#include <utility>

#include "../../jobs.h"

namespace qspec {
namespace {

constexpr char kName[] = "avx2";
constexpr int kLanes = 8, kRegisters = 16, kTileRows = 6, kTurnPairs = 4, kTileQueries = 6;
constexpr bool kEightStreams = false;
#include "../../kernels/vectors.h"

QSPEC_INLINE F fused(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
QSPEC_INLINE F widen(H x) { return _mm256_cvtph_ps(__m128i(x)); }
QSPEC_INLINE H narrow(F x) { return H(_mm256_cvtps_ph(x, 0)); }
QSPEC_INLINE F widen_bfloat(H x) { return F(U(_mm256_cvtepu16_epi32(__m128i(x))) << 16); }
QSPEC_INLINE bool any_above(F a, F b) { return _mm256_movemask_ps(F(a > b)); }

// Stops the compiler from regrouping a chain of additions, which spills registers.
QSPEC_INLINE I in_order(I sum) {
  asm("" : "+x"(sum));
  return sum;
}
QSPEC_INLINE I add_word_products(I sum, I a, I b) {
  return in_order(sum + I(_mm256_madd_epi16(__m256i(a), __m256i(b))));
}
QSPEC_INLINE I byte_products(I a, I b) { return I(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
#include "../../kernels/words.h"
#include "../../kernels/pairs.h"
#include "../../kernels/table.h"

}  // namespace
extern const Kernels kAvx2 = kTable;
}  // namespace qspec
