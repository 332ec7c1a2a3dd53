// AVX-512 with VNNI.
#include <immintrin.h>

#include <utility>

#include "../../jobs.h"

namespace qspec {
namespace {

constexpr char kName[] = "avx512";
constexpr int kLanes = 16, kRegisters = 32, kTileRows = 12, kTurnPairs = 1, kTileQueries = 6;
constexpr bool kEightStreams = true;
#include "../../kernels/vectors.h"

QSPEC_INLINE F fused(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
QSPEC_INLINE F widen(H x) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
QSPEC_INLINE H narrow(F x) { return H(_mm512_maskz_cvtps_ph(0xffff, x, 0)); }
QSPEC_INLINE F widen_bfloat(H x) { return F(U(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x))) << 16); }
QSPEC_INLINE bool any_above(F a, F b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

// In assembly, because GCC surrounds the VNNI intrinsics with register copies.
QSPEC_INLINE I add_word_products(I sum, I a, I b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#include "../../kernels/words.h"

template <int Bits>
struct ByteDot : PlainSum {
  static constexpr int kSteps = 8 / Bits;
  static QSPEC_INLINE I unpack(I packed, int step) {
    return Bits == 8 ? packed : packed >> 4 * step & 0x0f0f0f0f;
  }
  static QSPEC_INLINE I add(I sum, I weights, I x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
  }
};

template <int Bits, bool Wide, int Rows>
using Dot = std::conditional_t<Wide, WordDot<Bits>, ByteDot<Bits>>;
#include "../../kernels/table.h"

}  // namespace
extern const Kernels kAvx512 = kTable;
}  // namespace qspec
