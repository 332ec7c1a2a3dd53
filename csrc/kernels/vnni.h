// Dot products for x86 with VNNI. The including file defines QSPEC_VEX, which picks an encoding.

constexpr bool kPairsOnly = false;

// These are in assembly, because GCC surrounds the VNNI intrinsics with register copies.
QSPEC_INLINE I add_word_products(I sum, I a, I b) {
  asm(QSPEC_VEX "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
QSPEC_INLINE I add_byte_products(I sum, I weights, I x) {
  asm(QSPEC_VEX "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
  return sum;
}
#include "words.h"

template <int Bits>
struct ByteDot : PlainSum {
  static constexpr int kSteps = 8 / Bits;
  static QSPEC_INLINE I unpack(I packed, int step) {
    return Bits == 4 ? packed >> 4 * step & 0x0f0f0f0f : packed;
  }
  static QSPEC_INLINE I add(I sum, I weights, I x) { return add_byte_products(sum, weights, x); }
};

// A product takes four cycles or five and two start in each, so with fewer than ten sums the
// multipliers wait. Few rows therefore keep two sums for each output, one for the low nibble of a byte
// and one for the high. The high one need not be shifted down until the block ends.
template <bool Wide>
struct NibbleDot {
  static constexpr int kSteps = Wide ? 4 : 2;
  struct Sum {
    I low, high;
  };
  struct Nibbles {
    I codes;
    bool high;
  };
  static QSPEC_INLINE Sum start(int32_t zero) { return {splat(zero), I{}}; }
  static QSPEC_INLINE Nibbles unpack(I packed, int step) {
    const bool high = step >= kSteps / 2;
    const uint32_t low_nibbles = Wide ? 0x000f000f : 0x0f0f0f0f;
    return {I(U(packed) >> (Wide && step % 2 ? 8 : 0) & low_nibbles << 4 * high), high};
  }
  static QSPEC_INLINE I fetch(const char* x) { return PlainSum::fetch(x); }
  static QSPEC_INLINE Sum add(Sum sum, Nibbles weights, I x) {
    I& part = weights.high ? sum.high : sum.low;
    part = Wide ? add_word_products(part, weights.codes, x) : add_byte_products(part, weights.codes, x);
    return sum;
  }
  static QSPEC_INLINE I finish(Sum sum) { return sum.low + (sum.high >> 4); }
};

template <int Bits, bool Wide, int Rows>
using Dot = std::conditional_t<Bits == 4 && Rows <= kRegisters / 8, NibbleDot<Wide>,
                               std::conditional_t<Wide, WordDot<Bits>, ByteDot<Bits>>>;
