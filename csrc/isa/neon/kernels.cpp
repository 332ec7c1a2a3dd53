// 64-bit Arm with the dot-product extension.
#include <arm_neon.h>

#include <utility>

#include "../../jobs.h"

namespace qspec {
namespace {

constexpr char kName[] = "neon";
constexpr int kLanes = 4, kRegisters = 32, kTileRows = 5, kTurnPairs = 1, kTileQueries = 3;
constexpr bool kEightStreams = false, kPairsOnly = false;
#include "../../kernels/vectors.h"

QSPEC_INLINE F fused(F a, F b, F c) {
  return F(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
QSPEC_INLINE F widen(H x) { return F(vcvt_f32_f16(float16x4_t(x))); }
QSPEC_INLINE F widen_bfloat(H x) { return F(__builtin_convertvector(x, U) << 16); }
QSPEC_INLINE bool any_above(F a, F b) { return vmaxvq_u32(uint32x4_t(a > b)); }
QSPEC_INLINE I bytes_to_lanes(const char* from) { return __builtin_convertvector(load<B>(from), I); }
QSPEC_INLINE I bytes_to_words(const char* from) { return I(vmovl_s8(load<int8x8_t>(from))); }
QSPEC_INLINE I look_up(const uint8_t* table, I nibbles) {
  return I(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(nibbles)));
}

// Sums of products of signed words. The two of a lane are added only at the end.
struct WordPairs {
  int32x4_t low{}, high{};
  QSPEC_INLINE void add(I a, I b) {
    low = vmlal_s16(low, vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b)));
    high = vmlal_high_s16(high, int16x8_t(a), int16x8_t(b));
  }
  QSPEC_INLINE I finish() const { return I(vpaddq_s32(low, high)); }
};

// SDOT takes bytes, so a 16-bit code is kept as 256 * high + low: four lows, then four highs.
QSPEC_INLINE void store_wide(char* to, I codes) {
  const I high = (codes + 128) >> 8;
  store(to, __builtin_convertvector(codes - high * 256, B));
  store(to + 4, __builtin_convertvector(high, B));
}

template <int Bits, bool Wide, int Rows>
struct Dot {
  static constexpr int kSteps = 8 / Bits;
  struct Sum {
    I low, high;
  };
  // SDOT is signed, so 8-bit codes are centred as they are unpacked and need no correction.
  static QSPEC_INLINE Sum start(int32_t zero) { return {splat(Bits == 8 ? 0 : zero), I{}}; }
  static QSPEC_INLINE I unpack(I packed, int step) {
    if (Bits == 4) return packed >> 4 * step & 0x0f0f0f0f;
    return Bits == 8 ? I(U(packed) ^ 0x80808080u) : packed;
  }
  static QSPEC_INLINE int8x8_t fetch(const char* x) {
    return Wide ? load<int8x8_t>(x) : int8x8_t(vdup_n_s32(load<int32_t>(x)));
  }
  static QSPEC_INLINE Sum add(Sum sum, I weights, int8x8_t x) {
    sum.low = I(vdotq_lane_s32(int32x4_t(sum.low), int8x16_t(weights), x, 0));
    if (Wide) sum.high = I(vdotq_lane_s32(int32x4_t(sum.high), int8x16_t(weights), x, 1));
    return sum;
  }
  static QSPEC_INLINE I finish(Sum sum) { return sum.low + sum.high * 256; }
};
#include "../../kernels/kernel_set.h"

}  // namespace
extern const Kernels kNeon = kernel_set(kDotKernels);
}  // namespace qspec
