// Winograd's identity, w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1, for half of the products.
// It trades a quarter of the multiplications for additions, and gives the same sums modulo 2^32.
// That pays on AMD's cores, where two vector pipes that only add are idle beside the two multipliers.
// The w0 w1 are summed once for all rows, and the x0 x1 once for all tiles.

// VNNI multiplies unsigned bytes by signed ones. With these added to w0 and w1, any activation code of
// 8 bits leaves the first factor within 0 to 255, and the second within -128 to 127.
constexpr int kFirstShift = 120, kSecondShift = -8;

// A step takes two broadcasts of activations, for which one vector of a tile crosses and the other
// does not. That keeps all four pipes evenly busy.
constexpr bool crosses_at(int step, int vector) { return step % 2 == vector; }

#if defined(__AVX512VNNI__)
// With fewer rows, summing the w0 w1 costs as much as is saved.
constexpr bool may_cross(int rows, bool wide) { return rows >= (wide ? 4 : 5); }
QSPEC_INLINE bool crosses(int type, int rows, bool wide) {
  return type == kInt4 && may_cross(rows, wide) && __builtin_cpu_is("amd");
}

template <bool Wide>
struct CrossedDot : PlainSum {
  using Plain = std::conditional_t<Wide, WordDot<4>, ByteDot<4>>;
  typedef uint8_t Bytes __attribute__((vector_size(sizeof(I))));
  static constexpr int kSteps = Plain::kSteps / 2;
  struct Weights {
    I first, second;
    bool crossed;
  };
  struct Inputs {
    I first, second;
  };
  static QSPEC_INLINE I plus(I a, I b) { return Wide ? I(Words(a) + Words(b)) : I(Bytes(a) + Bytes(b)); }
  static QSPEC_INLINE Weights unpack(I packed, int step) {
    return {Plain::unpack(packed, 2 * step), Plain::unpack(packed, 2 * step + 1), false};
  }
  // Marks the weights as crossed, and adds their w0 w1 to `own`.
  static QSPEC_INLINE void cross(Weights& w, I& own) {
    if (!Wide) w.first = I(Bytes(w.first) + kFirstShift), w.second = I(Bytes(w.second) + uint8_t(kSecondShift));
    asm("" : "+v"(w.first), "+v"(w.second));  // Or GCC may add the shifts to each row's activations instead.
    w.crossed = true;
    own = Plain::add(own, w.first, w.second);
  }
  static QSPEC_INLINE Inputs fetch(const char* x) { return {PlainSum::fetch(x), PlainSum::fetch(x + 4)}; }
  static QSPEC_INLINE I add(I sum, Weights w, Inputs x) {
    if (w.crossed) return Plain::add(sum, plus(w.first, x.second), plus(w.second, x.first));
    return Plain::add(Plain::add(sum, w.first, x.first), w.second, x.second);
  }
};
#else
constexpr bool may_cross(int, bool) { return false; }
constexpr bool crosses(int, int, bool) { return false; }
template <bool Wide>
struct CrossedDot;
#endif

// What crossing adds to a row's sums whatever the weights are.
template <bool Wide>
struct CrossedTerms {
  U terms{};

  // Words cross neighbouring columns, in steps of four. Bytes cross columns four apart, in steps of eight.
  QSPEC_INLINE void add(I codes) {
    constexpr int kApart = Wide ? 1 : 4;
    const U other = U(shuffle<partner<kApart % kLanes>>(codes, Lanes{}));
    const I is_first = (lane_numbers(Lanes{}) & kApart) == 0;
    terms += U(codes) * (is_first ? other + (Wide ? 0 : kFirstShift) : U(splat(Wide ? 0 : kSecondShift)));
  }
  QSPEC_INLINE uint32_t of_vector(int vector) const {
    if (!Wide) return crosses_at(0, vector) ? sum_of(terms) : 0;
    return sum_of((lane_numbers(Lanes{}) >> 2 & 1) == vector ? terms : U{});
  }
};
