// One tile of outputs against every row. Within a block the sums are exact integers, and blocks
// are added in column order, so a row's result cannot depend on its neighbours.

constexpr int kPair = 2 * sizeof(I);
constexpr int kPrefetchBytes = 4096;

// Walks ahead of the weights. With several row groups, each fetches its share of the next tile.
struct Lookahead {
  const char* at;
  int shift;
  QSPEC_INLINE void advance(int bytes) {
    for (int line = 0; line < bytes; line += 64) prefetch(at + (line >> shift));
    at += bytes >> shift;
  }
};

QSPEC_INLINE void load_scales(bool wide, const char*& w, Lookahead& ahead, F (&out)[2]) {
  for (int t = 0; t < 2; t++)
    out[t] = wide ? load<F>(w + t * sizeof(F)) : widen(load<H>(w + t * sizeof(H)));
  if (wide) w += kPair, ahead.advance(kPair);
  else w += kPair / 2, ahead.advance(kPair / 2);
}

template <int Bits, bool Wide, int Rows>
__attribute__((noinline)) void multiply_codes(const Run& run, const char* w, const char* x,
                                              Lookahead ahead, F (*__restrict totals)[2]) {
  using D = Dot<Bits, Wide>;
  constexpr int kRowBytes = kUnit * (Wide ? 2 : 1), kVectorBytes = kRowBytes / Bits;
  const auto* meta = reinterpret_cast<const BlockMeta*>(x + size_t(2) * run.columns * Rows);
  const int group = run.group, block = run.block;
  const bool wide_scales = run.wide_scales, has_offsets = run.offsets;
  for (int left = run.columns; left > 0; left -= group) {
    F scales[2], offsets[2] = {};
    load_scales(wide_scales, w, ahead, scales);
    if (has_offsets) load_scales(wide_scales, w, ahead, offsets);
    for (int done = 0; done < group; done += block, meta += Rows) {
      typename D::Sum sums[Rows][2];
      QSPEC_UNROLL
      for (int r = 0; r < Rows; r++) sums[r][0] = sums[r][1] = D::start(meta[r].zero);
      int column = 0;
      do {
#pragma GCC unroll 1
        for (int v = 0; v < Bits; v++, w += kPair, x += kVectorBytes) {
          ahead.advance(kPair);
          const I packed[2] = {load<I>(w), load<I>(w + sizeof(I))};
          QSPEC_UNROLL
          for (int step = 0; step < D::kSteps; step++) {
            const auto first = D::unpack(packed[0], step), second = D::unpack(packed[1], step);
            QSPEC_UNROLL
            for (int r = 0; r < Rows; r++) {
              const auto inputs = D::fetch(x + r * kRowBytes + step * (kVectorBytes / D::kSteps));
              sums[r][0] = D::add(sums[r][0], first, inputs);
              sums[r][1] = D::add(sums[r][1], second, inputs);
            }
          }
        }
        x += (Rows - 1) * kRowBytes;
        QSPEC_UNROLL
        for (int r = 0; r < Rows; r++)
          for (int t = 0; t < 2; t++) sums[r][t] = D::settle(sums[r][t]);
      } while ((column += kUnit) < block);
      QSPEC_UNROLL
      for (int r = 0; r < Rows; r++)
        for (int t = 0; t < 2; t++)
          totals[r][t] =
              fused(to_float(D::finish(sums[r][t])), scales[t] * meta[r].scale, totals[r][t]);
      if (has_offsets)
        for (int r = 0; r < Rows; r++)
          for (int t = 0; t < 2; t++)
            totals[r][t] = fused(offsets[t], splat(meta[r].sum), totals[r][t]);
    }
  }
}

template <int Rows>
__attribute__((noinline)) void multiply_floats(const Run& run, const char* w, const char* x,
                                               Lookahead ahead, F (*__restrict totals)[2]) {
  const Code code = run.code;
  F sums[Rows][2] = {};
  for (int unit = 0; unit < run.columns; unit += kUnit, x += 4 * kUnit * (Rows - 1))
    for (int i = 0; i < kUnit; i++, x += 4) {
      F column[2];
      if (code == Code::kBfloat) {
        for (int t = 0; t < 2; t++)
          column[t] = F(__builtin_convertvector(load<H>(w + t * sizeof(H)), U) << 16);
        w += kPair / 2, ahead.advance(kPair / 2);
      } else {
        load_scales(code == Code::kFloat, w, ahead, column);
      }
      QSPEC_UNROLL
      for (int r = 0; r < Rows; r++)
        for (int t = 0; t < 2; t++)
          sums[r][t] = fused(column[t], splat(load<float>(x + 4 * kUnit * r)), sums[r][t]);
    }
  QSPEC_UNROLL
  for (int r = 0; r < Rows; r++)
    for (int t = 0; t < 2; t++) totals[r][t] += sums[r][t];
}

template <int Rows = kTileRows>
QSPEC_INLINE void multiply_run(int rows, bool wide, const Run& run, const char* w, const char* x,
                               Lookahead ahead, F (*totals)[2]) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_run<Rows - 1>(rows, wide, run, w, x, ahead, totals);
  auto* kernel = multiply_floats<Rows>;
  if (run.code == Code::kInt4)
    kernel = wide ? multiply_codes<4, true, Rows> : multiply_codes<4, false, Rows>;
  if (run.code == Code::kInt8)
    kernel = wide ? multiply_codes<8, true, Rows> : multiply_codes<8, false, Rows>;
  kernel(run, w, x, ahead, totals);
}

QSPEC_INLINE F silu(F x) { return x / (1.0f + exp2_of(x * -kLog2e)); }

QSPEC_INLINE void write_outputs(Epilogue epilogue, F y, float* to, int count) {
  F old{};
  if (epilogue == Epilogue::kAdd || epilogue == Epilogue::kGate) {
    if (count >= kLanes) old = load<F>(to);
    else for (int i = 0; i < count; i++) old[i] = to[i];
    y = epilogue == Epilogue::kAdd ? old + y : silu(old) * y;
  }
  if (count >= kLanes) store(to, y);
  else for (int i = 0; i < count; i++) to[i] = y[i];
}

void multiply(const LinearJob& job, int tile) {
  const Packed& weights = job.weights;
  const char* w = weights.data + tile * weights.tile_bytes;
  const int shift = lesser(31 - __builtin_clz(job.row_groups), 4);
  F bias[2] = {};
  if (job.bias) __builtin_memcpy(bias, job.bias + tile * 2 * kLanes, sizeof bias);
  for (int group = 0; group < job.row_groups; group++) {
    const int first = group_start(job, group), rows = group_start(job, group + 1) - first;
    F totals[kTileRows][2];
    for (int r = 0; r < rows; r++) totals[r][0] = bias[0], totals[r][1] = bias[1];
    for (const Run* run = weights.runs; run < weights.runs + weights.run_count; run++) {
      const size_t share = (group & ((1 << shift) - 1)) * weights.tile_bytes + run->tile_offset;
      const Lookahead ahead{w + (shift ? weights.tile_bytes : kPrefetchBytes) + (share >> shift),
                            shift};
      const char* x = job.prepared + first * weights.row_bytes + rows * run->row_offset;
      multiply_run(rows, job.bits == 16, *run, w + run->tile_offset, x, ahead, totals);
    }
    for (int r = 0; r < rows; r++) {
      float* to = job.target + (first + r) * job.target_stride;
      if (job.epilogue == Epilogue::kSwiglu) {
        write_outputs(Epilogue::kStore, silu(totals[r][0]) * totals[r][1], to + tile * kLanes,
                      weights.outputs / 2 - tile * kLanes);
        continue;
      }
      for (int t = 0; t < 2; t++) {
        const int column = (2 * tile + t) * kLanes;
        write_outputs(job.epilogue, totals[r][t], to + column, weights.outputs - column);
      }
    }
  }
}
