// Reads a tile's stream: its scales, and its codes as the nibbles or bytes that a Dot multiplies.

// Where a run starts in each plane, and where to fetch ahead.
struct Streams {
  const char *first, *second;
  Lookahead ahead, second_ahead;
};

QSPEC_INLINE void load_floats(bool wide, const char*& w, F (&out)[2]) {
  for (int t = 0; t < 2; t++)
    out[t] = wide ? load<F>(w + t * sizeof(F)) : widen(load<H>(w + t * sizeof(H)));
  w += wide ? kPair : kPair / 2;
}

// The scales and zero points of the group at hand.
struct GroupScales {
  F scales[2] = {}, zero_points[2] = {};
  const char *bases = nullptr, *steps = nullptr;

  QSPEC_INLINE void next(const Run& run, int column, Streams& in) {
    if (run.exponents) return read_exponents(column, in);
    if (!run.steps) {
      load_floats(run.wide_scales, in.first, scales);
      in.ahead.advance(run.wide_scales);
      if (run.zero_points) {
        load_floats(run.wide_scales, in.first, zero_points);
        in.ahead.advance(run.wide_scales);
      }
      if (run.lift != 0)
        for (int t = 0; t < 2; t++)
          zero_points[t] = fused(scales[t], splat(run.lift), run.zero_points ? zero_points[t] : F{});
      return;
    }
    if (column % kSteppedColumns == 0) skip_head(run, in);
    const char* from = bases;
    multiply_steps(run, from, scales);
    if (run.zero_points) multiply_steps(run, from, zero_points);
  }

 private:
  QSPEC_INLINE void read_exponents(int column, Streams& in) {
    // An exponent of zero stands for the next power of two down, which is subnormal.
    for (int t = 0; t < 2; t++, in.first += kLanes)
      scales[t] = F(greater((bytes_to_lanes(in.first) & 0xff) << 23, splat(1 << 22)));
    if (column & kUnit) in.ahead.advance(false);  // Two groups' exponents fill half a pair.
  }
  QSPEC_INLINE void skip_head(const Run& run, Streams& in) {
    const int arrays = run.zero_points ? 2 : 1;
    bases = in.first;
    steps = bases + arrays * (run.wide_scales ? kPair : kPair / 2);
    in.first = steps + arrays * (kSteppedColumns / run.group) * 2 * kLanes;
    for (const char* at = bases; at < in.first; at += kPair) in.ahead.advance(in.first - at >= kPair);
  }
  QSPEC_INLINE void multiply_steps(const Run& run, const char*& from, F (&out)[2]) {
    load_floats(run.wide_scales, from, out);
    for (int t = 0; t < 2; t++, steps += kLanes) out[t] *= to_float(bytes_to_lanes(steps));
  }
};

// Plain 4- and 8-bit codes are multiplied as they are stored. The others are stored as nibbles and
// something more, and each vector of them is decoded into two vectors of bytes.
template <int Type>
struct Decoder {
  static constexpr WeightType kType = kWeightTypes[Type];
  static constexpr int kHighBits = kType.high_bits;
  static constexpr bool kAsStored = !kHighBits && !kType.levels && !kType.plane_step;
  static constexpr int kVectors = kAsStored ? 1 : 2;
  // No decoded code has more bits.
  static constexpr int kBits = kAsStored ? kType.lane_bits : kType.centre <= 64 ? 7 : 8;
  static constexpr int kColumns = 32 / kType.lane_bits;  // One stored vector holds this many.
  U stored[2], more[2];

  QSPEC_INLINE void start_block(Streams& in) {
    if constexpr (kHighBits > 0) read(in.first, in.ahead, more);
  }
  QSPEC_INLINE void next(Streams& in) {
    read(in.first, in.ahead, stored);
    if constexpr (kType.plane_step > 0) read(in.second, in.second_ahead, more);
  }
  // It must be called once for each decoded vector, in order.
  QSPEC_INLINE I decode(const Run& run, int t, int half) {
    const U first = stored[t], nibbles = first >> 4 * half & 0x0f0f0f0f;
    if constexpr (kAsStored) {
      return I(first);
    } else if constexpr (kType.levels) {
      return look_up(run.levels, I(nibbles));
    } else if constexpr (kHighBits > 0) {
      const U high = more[t] << 4 & (kHighBits == 1 ? 0x10101010 : 0x30303030);
      more[t] >>= kHighBits;
      return I(nibbles | high);
    } else {
      const U second = more[t] >> 4 * half & 0x0f0f0f0f;
      if (kType.plane_step == 16) return I(((half ? first : first << 4) & 0xf0f0f0f0) | second);
      // 56 moves the centre from 8 * 8 + 8 to 128, where that of other bytes is.
      return I(((half ? first >> 1 : first << 3) & 0x78787878) + second + 0x38383838);
    }
  }

 private:
  static QSPEC_INLINE void read(const char*& from, Lookahead& ahead, U (&to)[2]) {
    ahead.advance();
    for (int t = 0; t < 2; t++, from += sizeof(U)) to[t] = load<U>(from);
  }
};
