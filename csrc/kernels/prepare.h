// One row's way into a linear op: norm, permutation, input scales, Hadamard, quantization.

template <int Distance = 1>
QSPEC_INLINE F butterflies(F v) {
  const F other = shuffle<partner<Distance>>(v, Lanes{});
  v = (lane_numbers(Lanes{}) & Distance) != 0 ? other - v : v + other;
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

// The rows of a group are interleaved unit by unit, so that a kernel reads them as one stream.
constexpr int row_unit(int type) {
  return kWeightTypes[type].half_groups ? kUnit / 2 : kUnit;
}

size_t prepared_bytes(const Run& run) {
  if (is_float(kWeightTypes[run.type])) return run.columns * sizeof(float);
  return run.columns * sizeof(int16_t) + run.columns / run.block * sizeof(BlockMeta);
}

template <bool Wide>
void quantize(const Run& run, const float* x, float factor, float limit, char* out, int row,
              int rows) {
  constexpr int kBytes = Wide ? 2 : 1;
  char* metas = out + size_t(2) * run.columns * rows + row * sizeof(BlockMeta);
  const bool crossing = crosses(run.type, rows, Wide);
  const int unit = row_unit(run.type);
  for (int first = 0; first < run.columns; first += run.block) {
    // The largest value takes the most negative code, the one that has no positive twin.
    const float peak = extreme_of(x + first, run.block);
    const float inverse = __builtin_fabsf(peak) > 1e-30f ? -limit / peak : 0.0f;
    I total{};
    U crossed{};
    for (int i = first; i < first + run.block; i += kLanes) {
      const F scaled = greater(lesser(load<F>(x + i) * inverse, splat(limit - 1)), splat(-limit));
      const I codes = I(scaled + kRounder) - kRounderBits;
      total += codes;
      if (crossing) crossed += crossed_products(codes);
      char* to = out + (size_t(i & -unit) * rows + row * unit + (i & (unit - 1))) * kBytes;
      if constexpr (Wide) store_wide(to, codes);
      else store(to, __builtin_convertvector(codes, B));
    }
    const int32_t sum = sum_of(total);
    const float scale = peak / -limit * factor;
    store(metas, BlockMeta{scale * run.unit, int32_t(-run.centre * sum - sum_of(crossed)), scale * float(sum)});
    metas += rows * sizeof(BlockMeta);
  }
}

QSPEC_INLINE int group_start(const LinearJob& job, int group) {
  return group * job.rows / job.row_groups;
}

// One row of bytes takes so little arithmetic that it outruns the far stream's fetches. Held as
// words, the same codes give the same sums, and on Zen 4 the pass is a seventh quicker.
QSPEC_INLINE bool as_words(const LinearJob& job, int rows) {
  return job.bits == 16 || (rows == 1 && kEightStreams && one_far_stream());
}

// Leaves a row in `x` as it is before rounding, but for a factor common to it, which is returned.
// That goes into the scales, since it cannot change a code.
QSPEC_INLINE float transform_row(const LinearJob& job, int row, float* x) {
  const int n = job.weights.inputs;
  const float* source = job.source[job.source_rows ? job.source_rows[row] : row];
  if (job.permutation)
    for (int i = 0; i < n; i++) x[i] = source[job.permutation[i]] * job.gain[i];
  else
    for (int i = 0; i < n; i += kLanes) store(x + i, load<F>(source + i) * load<F>(job.gain + i));
  const float factor = job.eps < 0 ? 1.0f : inverse_rms(source, n, job.eps);
  if (!job.hadamard) return factor;
  hadamard(x, n, job.hadamard);
  return factor / __builtin_sqrtf(float(job.hadamard));
}

// Activation codes run from -limit to limit - 1. The widest also split into two signed bytes.
QSPEC_INLINE float code_limit(const LinearJob& job, const Run& run) {
  return job.bits == 16 ? 127 * 256 : job.bits == 4 && run.type == kInt4 ? 8 : 128;
}

void prepare(const LinearJob& job, int row, float* x) {
  const Packed& weights = job.weights;
  const float factor = transform_row(job, row, x);
  const int group = ((row + 1) * job.row_groups - 1) / job.rows;
  const int first = group_start(job, group), rows = group_start(job, group + 1) - first;
  for (const Run* run = weights.runs; run < weights.runs + weights.run_count; run++) {
    char* out = job.prepared + first * weights.row_bytes + rows * run->row_offset;
    if (is_float(kWeightTypes[run->type])) {
      for (int i = 0; i < run->columns; i += kLanes)
        store(out + 4 * (size_t(i / kUnit * rows + row - first) * kUnit + i % kUnit),
              load<F>(x + i) * factor);
    } else {
      const auto round = as_words(job, rows) ? quantize<true> : quantize<false>;
      round(*run, x, factor, code_limit(job, *run), out, row - first, rows);
    }
    x += run->columns;
  }
}
