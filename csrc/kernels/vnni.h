// Dot products for x86 with VNNI. The including file defines add_byte_products.

template <int Bits>
struct ByteDot : PlainSum {
  static constexpr int kSteps = 8 / Bits;
  static QSPEC_INLINE I unpack(I packed, int step) {
    return Bits == 4 ? packed >> 4 * step & 0x0f0f0f0f : packed;
  }
  static QSPEC_INLINE I add(I sum, I weights, I x) { return add_byte_products(sum, weights, x); }
};

template <int Bits, bool Wide, int Rows>
using Dot = std::conditional_t<Wide, WordDot<Bits>, ByteDot<Bits>>;
