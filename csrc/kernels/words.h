// 16-bit activations as pairs of words, for instruction sets that multiply words into 32 bits.
// The including file defines add_word_products.

// A lane's two words hold inputs (0, 2) or (1, 3) of each four.
constexpr int word_order(int lane) { return (lane & ~3) | (lane >> 1 & 1) | (lane << 1 & 2); }

QSPEC_INLINE void store_wide(char* to, I codes) {
  store(to, __builtin_convertvector(shuffle<word_order>(codes, Lanes{}), H));
}

typedef uint16_t Words __attribute__((vector_size(4 * kLanes)));

// The members of a Dot that sums straight into 32-bit lanes.
struct PlainSum {
  using Sum = I;
  static QSPEC_INLINE I start(int32_t zero) { return splat(zero); }
  static QSPEC_INLINE I finish(I sum) { return sum; }
  static QSPEC_INLINE I fetch(const char* x) { return splat(load<int32_t>(x)); }
};

// Sums of products of signed words, two to a lane.
struct WordPairs {
  I sum{};
  QSPEC_INLINE void add(I a, I b) { sum = add_word_products(sum, a, b); }
  QSPEC_INLINE I finish() const { return sum; }
};

template <int CodeBits, int Bits = CodeBits == 4 ? 4 : 8>
struct WordDot : PlainSum {
  static constexpr int kSteps = 16 / Bits;
  static QSPEC_INLINE I unpack(I packed, int step) {
    const int shift = step % 2 * 8 + step / 2 * 4;
    const Words words = Words(packed) >> shift;
    return I(shift + Bits == 16 ? words : words & uint16_t((1 << Bits) - 1));
  }
  static QSPEC_INLINE I add(I sum, I weights, I x) { return add_word_products(sum, weights, x); }
};
