// One tile of outputs against every row. Within a block the sums are exact integers, and blocks
// are added in column order, so a row's result cannot depend on its neighbours.

// Each kernel set defines Dot<Bits, Wide, Rows>, which multiplies unsigned weight codes of at most
// Bits bits by activation codes of 8 bits, or of 16 if Wide. Rows lets it choose by register count.
// A Sum holds one output in each lane, for one row and one block, and must be exact in 32 bits.
template <class D>
concept DotProduct = requires(typename D::Sum sum, int32_t zero, I codes, int step, const char* x) {
  // Starts at `zero`, the block's BlockMeta::zero.
  sum = D::start(zero);
  // A vector of codes takes kSteps steps, each with an equal share of its columns. Their weights
  // are unpacked once for all rows. `x` points at a row's activations for them, which are bytes in
  // column order or, if Wide, as the set's store_wide() left them.
  requires D::kSteps > 0;
  sum = D::add(sum, D::unpack(codes, step), D::fetch(x));
  // It is called at least every kUnit columns, so that a narrow sum can be widened in time.
  sum = D::settle(sum);
  codes = D::finish(sum);
};

template <int Type, bool Wide, int Rows, bool Crossed = false>
__attribute__((noinline)) void multiply_codes(const Run& shared, const Streams& streams,
                                              const char* x, F (*totals)[2]) {
  using Codes = Decoder<Type>;
  using D = std::conditional_t<Crossed, CrossedDot, Dot<Codes::kBits, Wide, Rows>>;
  static_assert(DotProduct<D>);
  constexpr int kBytes = Wide ? 2 : 1, kRowBytes = row_unit(Type) * kBytes;
  constexpr int kPairBytes = Codes::kColumns * kBytes, kUnitPairs = kRowBytes / kPairBytes;
  constexpr int kStepBytes = kPairBytes / (Codes::kVectors * D::kSteps);
  constexpr int kPairs = Codes::kAsStored ? kTurnPairs : 1;
  const Run run = shared;
  const auto* meta = reinterpret_cast<const BlockMeta*>(x + size_t(2) * run.columns * Rows);
  const int pairs = run.block / Codes::kColumns;
  const bool has_zero_points = run.zero_points || run.lift != 0;
  Streams in = streams;
  in.ahead.quick = in.second_ahead.quick = false;
  GroupScales group;
  Codes codes;
  for (int column = 0, group_end = 0; column < run.columns; column += run.block, meta += Rows) {
    if (column == group_end) {
      group_end += run.group;
      group.next(run, column, in);
    }
    codes.start_block(in);
    typename D::Sum sums[Rows][2];
    QSPEC_UNROLL
    for (int r = 0; r < Rows; r++) sums[r][0] = sums[r][1] = D::start(meta[r].zero);
    [[maybe_unused]] I own[2] = {};  // What CrossedDot adds to every row alike.
    // One flat loop, of kPairs pairs a turn: around a nested one, GCC shuffles every sum from
    // register to register.
    int done = 0;
#pragma GCC unroll 1
    do {
      QSPEC_UNROLL
      for (int pair = 0; pair < kPairs; pair++) {
        codes.next(in);
        QSPEC_UNROLL
        for (int half = 0; half < Codes::kVectors; half++) {
          const I decoded[2] = {codes.decode(shared, 0, half), codes.decode(shared, 1, half)};
          QSPEC_UNROLL
          for (int step = 0; step < D::kSteps; step++, x += kStepBytes) {
            const auto first = D::unpack(decoded[0], step), second = D::unpack(decoded[1], step);
            if constexpr (Crossed) own[0] = D::add_own(own[0], first), own[1] = D::add_own(own[1], second);
            QSPEC_UNROLL
            for (int r = 0; r < Rows; r++) {
              const auto inputs = D::fetch(x + r * kRowBytes);
              sums[r][0] = D::add(sums[r][0], first, inputs);
              sums[r][1] = D::add(sums[r][1], second, inputs);
            }
          }
        }
      }
      const bool unit_ends = (done += kPairs) % kUnitPairs == 0;
      x += unit_ends * (Rows - 1) * kRowBytes;
      if (unit_ends) {
        QSPEC_UNROLL
        for (int r = 0; r < Rows; r++)
          for (int t = 0; t < 2; t++) sums[r][t] = D::settle(sums[r][t]);
      }
    } while (done < pairs);
    asm("" ::: "memory");  // Or GCC keeps a second copy of the totals on the stack.
    const auto add_block = [&](bool with_zero_points) __attribute__((always_inline)) {
      QSPEC_UNROLL
      for (int r = 0; r < Rows; r++)
        for (int t = 0; t < 2; t++) {
          const F sum = to_float(I(U(D::finish(sums[r][t])) - U(own[t])));
          const F total = fused(sum, group.scales[t] * meta[r].scale, totals[r][t]);
          totals[r][t] = with_zero_points ? fused(group.zero_points[t], splat(meta[r].sum), total) : total;
        }
    };
    if (has_zero_points) add_block(true);
    else add_block(false);
  }
}

template <int Type, int Rows>
__attribute__((noinline)) void multiply_floats(const Run& run, const Streams& streams,
                                               const char* x, F (*totals)[2]) {
  const char* w = streams.first;
  Lookahead ahead = streams.ahead;
  constexpr FloatFormat kFormat = kWeightTypes[Type].floats;
  constexpr int kVectors = kFormat == FloatFormat::kSingle ? 2 : 1, kColumns = 2 * kTurnPairs / kVectors;
  F sums[Rows][2] = {};
  int done = 0;
#pragma GCC unroll 1
  do {
    QSPEC_UNROLL
    for (int i = 0; i < kColumns; i++, x += 4) {
      if (i * kVectors % 2 == 0) ahead.advance();
      F column[2];
      if constexpr (kFormat == FloatFormat::kBfloat) {
        for (int t = 0; t < 2; t++, w += sizeof(H)) column[t] = widen_bfloat(load<H>(w));
      } else {
        load_floats(kFormat == FloatFormat::kSingle, w, column);
      }
      QSPEC_UNROLL
      for (int r = 0; r < Rows; r++)
        for (int t = 0; t < 2; t++)
          sums[r][t] = fused(column[t], splat(load<float>(x + 4 * kUnit * r)), sums[r][t]);
    }
    x += ((done += kColumns) % kUnit == 0) * 4 * kUnit * (Rows - 1);
  } while (done < run.columns);
  QSPEC_UNROLL
  for (int r = 0; r < Rows; r++)
    for (int t = 0; t < 2; t++) totals[r][t] += sums[r][t];
}

#ifdef __SANITIZE_ADDRESS__
constexpr int kMostRows = 3;  // With every access checked, each further row takes long to compile.
#else
constexpr int kMostRows = kTileRows;
#endif

using RunKernel = void (*)(const Run&, const Streams&, const char*, F (*)[2]);

template <int Type, bool Wide, int Rows>
constexpr RunKernel run_kernel() {
  if constexpr (is_float(kWeightTypes[Type])) return multiply_floats<Type, Rows>;
  else return multiply_codes<Type, Wide, Rows>;
}
template <bool Wide, int Rows, int... Types>
constexpr RunKernel kRunKernels[] = {run_kernel<Types, Wide, Rows>()...};

template <int Rows = kMostRows, int... Types>
QSPEC_INLINE RunKernel kernel_for(int type, int rows, bool wide, std::integer_sequence<int, Types...> all) {
  if constexpr (Rows > 1)
    if (rows < Rows) return kernel_for<Rows - 1>(type, rows, wide, all);
  if constexpr (may_cross(Rows))
    if (crosses(type, rows, wide)) return multiply_codes<kInt4, true, Rows, true>;
  return (wide ? kRunKernels<true, Rows, Types...> : kRunKernels<false, Rows, Types...>)[type];
}

QSPEC_INLINE F gated(Activation activation, F gate, F up) {
  if (activation != Activation::kClampedSilu) return activate(activation, gate) * up;
  constexpr float kLimit = 7, kSlope = 1.702f;  // As CLAMP_LIMIT and CLAMPED_SLOPE in ops.py.
  gate = lesser(splat(kLimit), gate);           // In this order, NaN stays NaN.
  up = lesser(splat(kLimit), greater(splat(-kLimit), up));
  return times_sigmoid(gate, gate * kSlope) * (up + 1.0f);
}

// Applies the epilogue to one row's totals, which include the bias, and stores them.
QSPEC_INLINE void store_outputs(const LinearJob& job, int tile, int row, const F (&totals)[2]) {
  float* to = job.target[row];
  if (job.epilogue == Epilogue::kGated)
    return store_some(to + tile * kLanes, gated(job.activation, totals[0], totals[1]),
                      job.weights.outputs / 2 - tile * kLanes);
  for (int t = 0; t < 2; t++) {
    const int column = (2 * tile + t) * kLanes, count = job.weights.outputs - column;
    F y = totals[t];
    if (job.epilogue == Epilogue::kAdd) y = load_some(to + column, count) + y;
    if (job.epilogue == Epilogue::kGate) y = gated(job.activation, load_some(to + column, count), y);
    store_some(to + column, y, count);
  }
}

void multiply(const LinearJob& job, int tile) {
  const Packed& weights = job.weights;
  const char *first_plane = weights.tile_data[tile], *second_plane = weights.second_data[tile];
  const int groups = job.row_groups, step = (kPair + groups - 1) / groups;
  F bias[2] = {};
  if (job.bias) __builtin_memcpy(bias, job.bias + tile * 2 * kLanes, sizeof bias);
  for (int group = 0; group < job.row_groups; group++) {
    const int first = group_start(job, group), rows = group_start(job, group + 1) - first;
    F totals[kMostRows][2];
    for (int r = 0; r < rows; r++) totals[r][0] = bias[0], totals[r][1] = bias[1];
    // Row groups share the fetching of the next tile.
    const auto ahead = [&](const char* plane, size_t bytes, size_t offset) {
      const size_t share = (group * bytes + offset) / groups;
      return Lookahead{uintptr_t(plane) + (groups > 1 ? bytes : 0) + share, step};
    };
    for (const Run* run = weights.runs; run < weights.runs + weights.run_count; run++) {
      const Streams streams{first_plane + run->tile_offset, second_plane + run->second_offset,
                            ahead(first_plane, weights.tile_bytes, run->tile_offset),
                            ahead(second_plane, weights.second_bytes, run->second_offset)};
      const char* x = job.prepared + first * weights.row_bytes + rows * run->row_offset;
      constexpr auto kTypes = std::make_integer_sequence<int, kWeightTypeCount>{};
      kernel_for(run->type, rows, as_words(job, rows), kTypes)(*run, streams, x, totals);
    }
    for (int r = 0; r < rows; r++) store_outputs(job, tile, first + r, totals[r]);
  }
}

constexpr LinearKernels kDotKernels{kMostRows, prepared_bytes, prepare, multiply};
