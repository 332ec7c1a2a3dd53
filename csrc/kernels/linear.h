// One tile of outputs against every row. Within a block the sums are exact integers, and blocks
// are added in column order, so a row's result cannot depend on its neighbours.

// Each kernel set defines Dot<Bits, Wide, Rows>, which multiplies unsigned weight codes of at most
// Bits bits by activation codes of 8 bits, or of 16 if Wide. Rows lets it choose by register count.
// A Sum holds one output in each lane, for one row and one block, and must be exact in 32 bits.
template <class D>
concept DotProduct = requires(typename D::Sum sum, int32_t zero, I codes, int step, const char* x) {
  // Starts at `zero`, one of the block's BlockMeta::zero.
  sum = D::start(zero);
  // A vector of codes takes kSteps steps, each with an equal share of its columns. Their weights
  // are unpacked once for all rows. `x` points at a row's activations for them, which are bytes in
  // column order or, if Wide, as the set's store_wide() left them.
  requires D::kSteps > 0;
  sum = D::add(sum, D::unpack(codes, step), D::fetch(x));
  codes = D::finish(sum);
};

QSPEC_INLINE bool has_zero_points(const Run& run) { return run.zero_points || run.lift != 0; }

// The only float arithmetic of a product, which every kernel set does alike.
template <bool WithZeroPoints>
QSPEC_INLINE F add_block(F total, I sum, F scales, F zero_points, const BlockMeta& meta) {
  total = fused(to_float(sum), scales * meta.scale, total);
  return WithZeroPoints ? fused(zero_points, splat(meta.sum), total) : total;
}

// Adds one block's sums, less `own`, to the totals of a row group. All are finished ahead of the
// branches: if each branch finishes its own, GCC spills the sums in the loop that makes them.
template <class D, bool InWords, int Rows>
QSPEC_INLINE void add_sums(const Run& run, bool with_zero_points, const typename D::Sum (&sums)[Rows][2],
                           const I (&own)[2], const F (&scales)[2], const F (&zero_points)[2],
                           const BlockMeta* meta, F (*totals)[2]) {
  const auto each_sum = [&](auto act) __attribute__((always_inline)) {
    QSPEC_UNROLL
    for (int r = 0; r < Rows; r++)
      for (int t = 0; t < 2; t++) act(r, t);
  };
  I finished[Rows][2];
  each_sum([&](int r, int t) { finished[r][t] = I(U(D::finish(sums[r][t])) - U(own[t])); });
  // Sums in words are always counted from the centre, which a run that counts from zero gives back.
  if constexpr (InWords)
    if (run.centre == 0) each_sum([&](int r, int t) { finished[r][t] -= D::finish(D::start(meta[r].zero[0])); });
  const auto add = [&]<bool WithZeroPoints>() __attribute__((always_inline)) {
    each_sum([&](int r, int t) {
      totals[r][t] = add_block<WithZeroPoints>(totals[r][t], finished[r][t], scales[t], zero_points[t], meta[r]);
    });
  };
  if (with_zero_points) add.template operator()<true>();
  else add.template operator()<false>();
}

template <int Type, bool Wide, int Rows, bool Crossed = false>
__attribute__((noinline)) void multiply_codes(const Run& run, const Streams& streams,
                                              const char* x, F (*totals)[2]) {
  using Codes = Decoder<Type>;
  using D = std::conditional_t<Crossed, CrossedDot<Wide>, Dot<Codes::kBits, Wide, Rows>>;
  static_assert(DotProduct<D>);
  constexpr int kBytes = Wide ? 2 : 1, kRowBytes = row_unit(Type) * kBytes;
  constexpr int kPairBytes = Codes::kColumns * kBytes, kUnitPairs = kRowBytes / kPairBytes;
  constexpr int kStepBytes = kPairBytes / (Codes::kVectors * D::kSteps);
  constexpr int kPairs = Codes::kAsStored ? kTurnPairs : 1;
  const BlockMeta* meta = metas_of(x, run, Rows);
  const int pairs = run.block / Codes::kColumns;
  const bool with_zero_points = has_zero_points(run);
  Streams in = streams;
  in.ahead.quick = in.second_ahead.quick = false;
  GroupScales group;
  Codes codes;
  for (int column = 0, group_end = 0; column < run.columns; column += run.block, meta += Rows) {
    if (column == group_end) {
      group_end += run.group;
      group.next(run, column, in);
    }
    // Many rows need every register. Left to choose, GCC keeps the scales in four and spills activations.
    if constexpr (Rows > kRegisters / 8) asm("" : "+m"(group));
    if constexpr (Rows <= kRegisters / 8) {
      in.ahead.translate_ahead();
      if constexpr (Codes::kType.plane_step > 0) in.second_ahead.translate_ahead();
    }
    codes.start_block(in);
    typename D::Sum sums[Rows][2];
    QSPEC_UNROLL
    for (int r = 0; r < Rows; r++)
      for (int t = 0; t < 2; t++) sums[r][t] = D::start(meta[r].zero[Crossed ? t : 0]);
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
          const I decoded[2] = {codes.decode(run, 0, half), codes.decode(run, 1, half)};
          QSPEC_UNROLL
          for (int step = 0; step < D::kSteps; step++, x += kStepBytes) {
            auto first = D::unpack(decoded[0], step), second = D::unpack(decoded[1], step);
            if constexpr (Crossed) crosses_at(step, 0) ? D::cross(first, own[0]) : D::cross(second, own[1]);
            QSPEC_UNROLL
            for (int r = 0; r < Rows; r++) {
              const auto inputs = D::fetch(x + r * kRowBytes);
              // The vector that crosses comes last, so that it can add to the inputs where they are.
              const bool swapped = Crossed && crosses_at(step, 0);
              if (swapped) sums[r][1] = D::add(sums[r][1], second, inputs);
              sums[r][0] = D::add(sums[r][0], first, inputs);
              if (!swapped) sums[r][1] = D::add(sums[r][1], second, inputs);
            }
          }
        }
      }
      const bool unit_ends = (done += kPairs) % kUnitPairs == 0;
      x += unit_ends * (Rows - 1) * kRowBytes;
    } while (done < pairs);
    asm("" ::: "memory");  // Or GCC keeps a second copy of the totals on the stack.
    if constexpr (Rows > kRegisters / 8) asm("" : "+m"(group));
    add_sums<D, sums_in_words(Codes::kBits, Wide)>(run, with_zero_points, sums, own, group.scales,
                                                   group.zero_points, meta, totals);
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
  else return multiply_codes<Type, Wide || !multiplies_bytes(Decoder<Type>::kBits), Rows>;
}
template <bool Wide, int Rows, int... Types>
constexpr RunKernel kRunKernels[] = {run_kernel<Types, Wide, Rows>()...};

template <int Rows = kMostRows, int... Types>
QSPEC_INLINE RunKernel kernel_for(int type, int rows, bool wide, std::integer_sequence<int, Types...> all) {
  if constexpr (Rows > 1)
    if (rows < Rows) return kernel_for<Rows - 1>(type, rows, wide, all);
  if constexpr (may_cross(Rows, true))
    if (wide && crosses(type, Rows, true)) return multiply_codes<kInt4, true, Rows, true>;
  if constexpr (may_cross(Rows, false))
    if (!wide && crosses(type, Rows, false)) return multiply_codes<kInt4, false, Rows, true>;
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

QSPEC_INLINE void start_totals(const LinearJob& job, int tile, int rows, F (*totals)[2]) {
  F bias[2] = {};
  if (job.bias) __builtin_memcpy(bias, job.bias + tile * 2 * kLanes, sizeof bias);
  for (int r = 0; r < rows; r++) totals[r][0] = bias[0], totals[r][1] = bias[1];
}

// The lines that a tile writes were last read on another core, or have left the cache. Asked for
// now, they do not hold up its stores, and with those the atomic operation that takes the next tile.
QSPEC_INLINE void claim_outputs(const LinearJob& job, int tile, RowGroup group) {
  const int width = job.epilogue == Epilogue::kGated ? kLanes : 2 * kLanes;
  for (int row = group.first; row < group.first + group.rows; row++)
    for (int column = 0; column < width; column += 64 / sizeof(float))
      __builtin_prefetch(job.target[row] + tile * width + column, 1);
}

// A lone reader of a tile fetches just ahead of itself. Several share the fetching of the next tile.
QSPEC_INLINE Streams streams_of(const LinearJob& job, int tile, const Run& run, int reader, int readers) {
  const Packed& weights = job.weights;
  const bool past_caches = job.from_memory && fetches_past_caches();
  const auto ahead = [&](const char* plane, size_t bytes, size_t offset) {
    if (readers == 1)
      return Lookahead{.at = uintptr_t(plane) + offset, .step = kPair, .past_caches = past_caches};
    return Lookahead{uintptr_t(plane) + bytes + (reader * bytes + offset) / readers, (kPair + readers - 1) / readers};
  };
  const char *first = weights.tile_data[tile], *second = weights.second_data[tile];
  return {first + run.tile_offset, second + run.second_offset, ahead(first, weights.tile_bytes, run.tile_offset),
          ahead(second, weights.second_bytes, run.second_offset)};
}

#include "unpacked.h"

void multiply_compact(const LinearJob& job, int tile);

void multiply(const LinearJob& job, int tile) {
  if constexpr (kPairsOnly)
    if (unpacks_once(job)) return (job.bits == 16 ? multiply_unpacked<true> : multiply_unpacked<false>)(job, tile);
  const Packed& weights = job.weights;
  if (weights.compact) return multiply_compact(job, tile);
  for (int index = 0; index < job.row_groups; index++) {
    const RowGroup group = row_group(job, index);
    F totals[kMostRows][2];
    start_totals(job, tile, group.rows, totals);
    claim_outputs(job, tile, group);
    for (const Run* run = weights.runs; run < weights.runs + weights.run_count; run++) {
      const RunKernel kernel = kernel_for(run->type, group.rows, as_words(job, *run, group.rows), AllTypes{});
      kernel(*run, streams_of(job, tile, *run, index, job.row_groups), group.prepared(job, *run), totals);
    }
    for (int r = 0; r < group.rows; r++) store_outputs(job, tile, group.first + r, totals[r]);
  }
}

constexpr LinearKernels kDotKernels{kMostRows, prepared_bytes, prepare, multiply};
