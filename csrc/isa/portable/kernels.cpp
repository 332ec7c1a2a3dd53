// Any little-endian processor, through the compiler's generic vectors.
#include <utility>

#include "../../jobs.h"

namespace qspec {
namespace {

constexpr char kName[] = "portable";
constexpr int kLanes = 4, kRegisters = 16, kTileRows = 3, kTurnPairs = 1, kTileQueries = 2;
constexpr bool kEightStreams = false;
#include "../../kernels/vectors.h"

QSPEC_INLINE F fused(F a, F b, F c) { return a * b + c; }

QSPEC_INLINE F widen(H x) {
  const U bits = __builtin_convertvector(x, U), rest = (bits & 0x7fff) << 13;
  const U normal = rest >= 0x0f800000 ? rest | 0x7f800000 : rest + (112 << 23);
  const U subnormal = U(F(rest + (113 << 23)) - 0x1p-14f);
  return F((rest < 0x00800000 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// Rounds to nearest even. The input is NaN or within the range of a half.
QSPEC_INLINE H narrow(F x) {
  const U rest = U(x) & 0x7fffffff;
  const U normal = (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
  const U subnormal = U(F(rest) + 0.5f) - 0x3f000000;
  const U half = rest > 0x7f800000 ? U{} + 0x7e00 : rest < (113 << 23) ? subnormal : normal;
  return __builtin_convertvector(half | (U(x) >> 16 & 0x8000), H);
}

QSPEC_INLINE F widen_bfloat(H x) { return F(__builtin_convertvector(x, U) << 16); }
QSPEC_INLINE bool any_above(F a, F b) { return sum_of(I(a > b)); }

QSPEC_INLINE void store_wide(char* to, I codes) { store(to, __builtin_convertvector(codes, H)); }

// Two products fit a float exactly (2 * 255 * 2^15 < 2^24), and
// floats multiply fast even where 32-bit integers do not.
template <int Bits, bool Wide, int Rows>
struct Dot {
  static constexpr int kSteps = 8 / Bits;
  using Sum = I;
  struct Four {
    F at[4];
  };
  static QSPEC_INLINE I start(int32_t zero) { return splat(zero); }
  static QSPEC_INLINE Four unpack(I packed, int step) {
    Four weights;
    for (int i = 0; i < 4; i++)
      weights.at[i] = to_float(packed >> (8 * i + 4 * step) & ((1 << Bits) - 1));
    return weights;
  }
  static QSPEC_INLINE F fetch(const char* x) {
    typedef int16_t Shorts __attribute__((vector_size(8)));
    return to_float(Wide ? __builtin_convertvector(load<Shorts>(x), I)
                         : __builtin_convertvector(load<B>(x), I));
  }
  static QSPEC_INLINE I add(I sum, const Four& weights, F x) {
    for (int i = 0; i < 4; i += 2)
      sum += __builtin_convertvector(weights.at[i] * x[i] + weights.at[i + 1] * x[i + 1], I);
    return sum;
  }
  static QSPEC_INLINE I settle(I sum) { return sum; }
  static QSPEC_INLINE I finish(I sum) { return sum; }
};
#include "../../kernels/table.h"

}  // namespace
extern const Kernels kPortable = kTable;
}  // namespace qspec
