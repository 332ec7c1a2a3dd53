// Dot products for x86 without VNNI, whose multiplications add only neighbouring pairs.
// The including file defines word_products and byte_products.

constexpr bool kPairsOnly = true;

// Stops the compiler from regrouping a chain of additions, which spills registers.
QSPEC_INLINE I in_order(I sum) {
  asm("" : "+v"(sum));
  return sum;
}
QSPEC_INLINE I add_word_products(I sum, I a, I b) { return in_order(sum + word_products(a, b)); }
// This is in assembly, or GCC moves the sums from register to register, of which none is spare.
QSPEC_INLINE I add_words(I sum, I more) {
  asm("vpaddw %1, %0, %0" : "+v"(sum) : "v"(more));
  return sum;
}
#include "words.h"

template <int Bits>
struct ByteDot;

// Each word of a lane takes 32 of a block's products. Counted from the weights' centre, their sum is at
// most 32 * 8 * 120 either way, so it fits and is widened only once, though it may wrap on the way.
// BlockMeta::zero holds the two words' starts, which take off the centre.
template <>
struct ByteDot<4> : PlainSum {
  static constexpr int kSteps = 2;
  static QSPEC_INLINE I unpack(I packed, int step) { return packed >> 4 * step & 0x0f0f0f0f; }
  static QSPEC_INLINE I add(I sum, I weights, I x) { return add_words(sum, byte_products(weights, x)); }
  static QSPEC_INLINE I finish(I sum) { return word_products(sum, splat(0x00010001)); }
};

// A pair of products fits a 16-bit lane (2 * 127 * 128).
template <>
struct ByteDot<7> : PlainSum {
  static constexpr int kSteps = 1;
  static QSPEC_INLINE I unpack(I packed, int) { return packed; }
  static QSPEC_INLINE I add(I sum, I weights, I x) {
    return add_word_products(sum, byte_products(weights, x), splat(0x00010001));
  }
};

// One row leaves registers for a sum for each place in a word, which saves shifting the nibbles
// down. The largest sum of a block, 16 * 0xf00 * 32512, still fits.
struct LoneWordDot {
  static constexpr int kSteps = 4;
  struct Sum {
    I at[3];
  };
  struct Nibbles {
    I words;
    int place;
  };
  static QSPEC_INLINE Sum start(int32_t zero) { return {{splat(zero), I{}, I{}}}; }
  static QSPEC_INLINE Nibbles unpack(I packed, int step) {
    const int place = step % 2 * 2 + step / 2;
    if (place == 3) return {I(Words(packed) >> 12), 0};
    return {packed & 0x000f000f << 4 * place, place};
  }
  static QSPEC_INLINE I fetch(const char* x) { return PlainSum::fetch(x); }
  static QSPEC_INLINE Sum add(Sum sum, Nibbles weights, I x) {
    sum.at[weights.place] = add_word_products(sum.at[weights.place], weights.words, x);
    return sum;
  }
  static QSPEC_INLINE I finish(Sum sum) { return sum.at[0] + (sum.at[1] >> 4) + (sum.at[2] >> 8); }
};

template <int Bits, bool Wide, int Rows>
using Dot = std::conditional_t<
    Wide, std::conditional_t<Bits == 4 && Rows == 1, LoneWordDot, WordDot<Bits>>, ByteDot<Bits>>;
