// One row's way into a linear op: norm, permutation, input scales, Hadamard, quantization.

template <int Distance = 1>
QSPEC_INLINE F butterflies(F v) {
  const F other = shuffle<partner<Distance>>(v, Lanes{});
  v = other + F(U(v) ^ U((lane_numbers(Lanes{}) & Distance) != 0) << 31);  // The upper one is subtracted.
  if constexpr (2 * Distance < kLanes) return butterflies<2 * Distance>(v);
  else return v;
}

void hadamard(float* x, int n, int block) {
  for (int i = 0; i < n; i += kLanes) store(x + i, butterflies(load<F>(x + i)));
  for (int half = kLanes; half < block; half *= 2)
    for (int base = 0; base < n; base += 2 * half)
      for (int i = base; i < base + half; i += kLanes) {
        const F a = load<F>(x + i), b = load<F>(x + i + half);
        store(x + i, a + b);
        store(x + i + half, a - b);
      }
}

// Without VNNI, products of bytes come as sums of two in 16 bits. Whole bytes would saturate those,
// so they are multiplied as words. Nibbles leave room to add up a whole block: see pairs.h.
constexpr bool multiplies_bytes(int bits) { return !kPairsOnly || bits < 8; }
constexpr bool sums_in_words(int bits, bool wide) { return kPairsOnly && bits == 4 && !wide; }

// What such a sum starts at: in each word, -8 times the sum of the activations that it will meet.
QSPEC_INLINE int32_t word_starts(U codes) {
  const I in_high_word = (lane_numbers(Lanes{}) & 2) != 0;
  const uint32_t low = sum_of(codes & ~U(in_high_word)), high = sum_of(codes & U(in_high_word));
  return int32_t(uint16_t(-(8 * low)) | -(8 * high) << 16);
}

// The rows of a group are interleaved unit by unit, so that a kernel reads them as one stream.
constexpr int row_unit(int type) {
  return kWeightTypes[type].half_groups ? kUnit / 2 : kUnit;
}

size_t prepared_bytes(const Run& run) {
  if (is_float(kWeightTypes[run.type])) return run.columns * sizeof(float);
  return run.columns * sizeof(int16_t) + run.columns / run.block * sizeof(BlockMeta);
}

// Some rows of a job, which a kernel multiplies together.
struct RowGroup {
  int first, rows;

  QSPEC_INLINE char* prepared(const LinearJob& job, const Run& run) const {
    return job.prepared + first * job.weights.row_bytes + rows * run.row_offset;
  }
};

QSPEC_INLINE RowGroup row_group(const LinearJob& job, int index) {
  if (job.row_groups == 1) return {0, job.rows};  // Divisions would show in the time of a small tile.
  const int first = index * job.rows / job.row_groups;
  return {first, (index + 1) * job.rows / job.row_groups - first};
}

QSPEC_INLINE RowGroup group_of_row(const LinearJob& job, int row) {
  return row_group(job, ((row + 1) * job.row_groups - 1) / job.rows);
}

// A row group's codes for one run are followed by their BlockMetas, as [block][row].
QSPEC_INLINE BlockMeta* metas_of(const char* codes, const Run& run, int rows) {
  return reinterpret_cast<BlockMeta*>(const_cast<char*>(codes) + size_t(2) * run.columns * rows);
}

// Rounds one block of a row, and hands each vector of codes to take(column, codes).
template <class Take>
QSPEC_INLINE BlockMeta round_block(const Run& run, const float* x, float factor, float limit, Take take) {
  const int block = run.block;
  // The largest value takes the most negative code, the one that has no positive twin.
  const float peak = extreme_of(x, block);
  const float inverse = __builtin_fabsf(peak) > 1e-30f ? -limit / peak : 0.0f;
  I total{};
  for (int i = 0; i < block; i += kLanes) {
    const F scaled = greater(lesser(load<F>(x + i) * inverse, splat(limit - 1)), splat(-limit));
    const I codes = I(scaled + kRounder) - kRounderBits;
    total += codes;
    take(i, codes);
  }
  const int32_t sum = sum_of(total);
  const float scale = peak / -limit * factor;
  const int32_t zero = int32_t(-uint32_t(run.centre) * sum);
  return {scale * run.unit, {zero, zero}, scale * float(sum)};
}

template <int... Types>
QSPEC_INLINE int decoded_bits(int type, std::integer_sequence<int, Types...>) {
  static constexpr int kBits[] = {Decoder<Types>::kBits...};
  return kBits[type];
}
using AllTypes = std::make_integer_sequence<int, kWeightTypeCount>;

// Rounding waits on no memory, so the same columns of the `next` row are fetched meanwhile.
template <bool Wide>
void quantize(const Run& shared, const float* x, const float* next, float factor, float limit, char* out,
              int row, int rows) {
  constexpr int kBytes = Wide ? 2 : 1;
  const Run run = shared;
  BlockMeta* meta = metas_of(out, run, rows) + row;
  const bool crossing = crosses(run.type, rows, Wide);
  const bool in_words = sums_in_words(decoded_bits(run.type, AllTypes{}), Wide);
  const int unit = row_unit(run.type);
  for (int first = 0; first < run.columns; first += run.block, meta += rows) {
    CrossedTerms<Wide> crossed;
    U starts{};
    *meta = round_block(run, x + first, factor, limit, [&](int column, I codes) {
      if (crossing) crossed.add(codes);
      if (in_words) starts += U(codes);
      const int i = first + column;
      __builtin_prefetch(next + i, 0, 2);
      char* to = out + (size_t(i & -unit) * rows + row * unit + (i & (unit - 1))) * kBytes;
      if constexpr (Wide) store_wide(to, codes);
      else store(to, __builtin_convertvector(codes, B));
    });
    for (int t = 0; t < 2; t++) {
      if (crossing) meta->zero[t] = int32_t(meta->zero[t] - crossed.of_vector(t));
      if (in_words) meta->zero[t] = word_starts(starts);
    }
  }
}

// Whether activations are held as words, though they may have fewer bits. The sums are the same.
// One row of bytes takes so little arithmetic that it outruns the far stream's fetches: on Zen 4,
// words make the pass a seventh quicker.
QSPEC_INLINE bool as_words(const LinearJob& job, const Run& run, int rows) {
  return job.bits == 16 || !multiplies_bytes(decoded_bits(run.type, AllTypes{})) ||
         (rows == 1 && kEightStreams && one_far_stream());
}

QSPEC_INLINE const float* source_row(const LinearJob& job, int row) {
  return job.source[job.source_rows ? job.source_rows[row] : row];
}

// Leaves a row in `x` as it is before rounding, but for a factor common to it, which is returned.
// That goes into the scales, since it cannot change a code.
QSPEC_INLINE float transform_row(const LinearJob& job, int row, float* x) {
  const int n = job.weights.inputs;
  const float* source = source_row(job, row);
  if (job.permutation) {
    // The processor cannot foresee these reads, and the row was written on other cores.
    fetch_lines(reinterpret_cast<const char*>(source), n * sizeof(float), false);
    for (int i = 0; i < n; i++) x[i] = source[job.permutation[i]];
  }
  const float* permuted = job.permutation ? x : source;
  for (int i = 0; i < n; i += kLanes) store(x + i, load<F>(permuted + i) * load<F>(job.gain + i));
  const float factor = job.eps < 0 ? 1.0f : inverse_rms(source, n, job.eps);
  if (!job.hadamard) return factor;
  hadamard(x, n, job.hadamard);
  return factor / __builtin_sqrtf(float(job.hadamard));
}

// Activation codes run from -limit to limit - 1. The widest also split into two signed bytes, and
// those of 8 bits leave room in their byte to add a 4-bit weight, as crossed.h does.
QSPEC_INLINE float code_limit(const LinearJob& job, const Run& run) {
  return job.bits == 16 ? 127 * 256 : job.bits == 4 && run.type == kInt4 ? 8 : 120;
}

void prepare(const LinearJob& job, int row, float* x) {
  const Packed& weights = job.weights;
  const float factor = transform_row(job, row, x);
  const float* next = source_row(job, lesser(row + 1, job.rows - 1));
  const RowGroup group = group_of_row(job, row);
  const auto [first, rows] = group;
  for (const Run* run = weights.runs; run < weights.runs + weights.run_count; run++) {
    char* out = group.prepared(job, *run);
    if (is_float(kWeightTypes[run->type])) {
      for (int i = 0; i < run->columns; i += kLanes)
        store(out + 4 * (size_t(i / kUnit * rows + row - first) * kUnit + i % kUnit),
              load<F>(x + i) * factor);
    } else {
      const auto round = as_words(job, *run, rows) ? quantize<true> : quantize<false>;
      round(*run, x, next, factor, code_limit(job, *run), out, row - first, rows);
    }
    x += run->columns, next += run->columns;
  }
}
