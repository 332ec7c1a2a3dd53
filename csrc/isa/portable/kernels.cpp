// Any little-endian processor, through the compiler's generic vectors.
#include <utility>

#include "../../jobs.h"

// The tests also build this set with 8 and 16, to show that the width changes no bit.
#ifndef QSPEC_PORTABLE_LANES
#define QSPEC_PORTABLE_LANES 4
#define QSPEC_PORTABLE_NAME "portable"
#define QSPEC_PORTABLE_KERNELS kPortable
#endif

namespace qspec {
namespace {

constexpr char kName[] = QSPEC_PORTABLE_NAME;
constexpr int kLanes = QSPEC_PORTABLE_LANES;
constexpr int kRegisters = 16, kTileRows = 3, kTurnPairs = 1, kTileQueries = 2;
constexpr bool kEightStreams = false, kPairsOnly = false;
#include "../../kernels/vectors.h"

#include "fused.h"

QSPEC_INLINE F widen(H x) {
  const U bits = __builtin_convertvector(x, U), rest = (bits & 0x7fff) << 13;
  const U normal = rest >= 0x0f800000 ? rest | 0x7f800000 : rest + (112 << 23);
  const U subnormal = U(F(rest + (113 << 23)) - 0x1p-14f);
  return F((rest < 0x00800000 ? subnormal : normal) | (bits & 0x8000) << 16);
}

QSPEC_INLINE F widen_bfloat(H x) { return F(__builtin_convertvector(x, U) << 16); }
QSPEC_INLINE bool any_above(F a, F b) { return sum_of(I(a > b)); }
QSPEC_INLINE I bytes_to_lanes(const char* from) { return __builtin_convertvector(load<B>(from), I); }
QSPEC_INLINE I bytes_to_words(const char* from) {
  typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));
  typedef int16_t Words __attribute__((vector_size(4 * kLanes)));
  return I(__builtin_convertvector(load<Bytes>(from), Words));
}
QSPEC_INLINE I look_up(const uint8_t* table, I nibbles) {
  uint8_t bytes[sizeof(I)];
  store(bytes, nibbles);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<I>(bytes);
}

// Sums of products of signed words, two to a lane.
struct WordPairs {
  I sum{};
  static QSPEC_INLINE I low(I pairs) { return I(U(pairs) << 16) >> 16; }
  QSPEC_INLINE void add(I a, I b) { sum += low(a) * low(b) + (a >> 16) * (b >> 16); }
  QSPEC_INLINE I finish() const { return sum; }
};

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
  typedef float Inputs __attribute__((vector_size(16)));
  static QSPEC_INLINE Inputs fetch(const char* x) {
    typedef int8_t Bytes __attribute__((vector_size(4)));
    typedef int16_t Shorts __attribute__((vector_size(8)));
    typedef int32_t Ints __attribute__((vector_size(16)));
    return __builtin_convertvector(Wide ? __builtin_convertvector(load<Shorts>(x), Ints)
                                        : __builtin_convertvector(load<Bytes>(x), Ints), Inputs);
  }
  static QSPEC_INLINE I add(I sum, const Four& weights, Inputs x) {
    for (int i = 0; i < 4; i += 2)
      sum += __builtin_convertvector(weights.at[i] * x[i] + weights.at[i + 1] * x[i + 1], I);
    return sum;
  }
  static QSPEC_INLINE I finish(I sum) { return sum; }
};
#include "../../kernels/kernel_set.h"

}  // namespace
extern const Kernels QSPEC_PORTABLE_KERNELS = kernel_set(kDotKernels);
}  // namespace qspec
