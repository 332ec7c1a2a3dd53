// One tile of outputs against every row. Within a block the sums are exact integers, and blocks
// are added in column order, so a row's result cannot depend on its neighbours.

QSPEC_INLINE void load_floats(bool wide, const char*& w, F (&out)[2]) {
  for (int t = 0; t < 2; t++)
    out[t] = wide ? load<F>(w + t * sizeof(F)) : widen(load<H>(w + t * sizeof(H)));
  w += wide ? kPair : kPair / 2;
}

template <int Bits, bool Wide, int Rows>
__attribute__((noinline)) void multiply_codes(const Run& run, const char* w, const char* x,
                                              Lookahead ahead, F (*totals)[2]) {
  using D = Dot<Bits, Wide, Rows>;
  constexpr int kRowBytes = kUnit * (Wide ? 2 : 1), kVectorBytes = kRowBytes / Bits;
  const auto* meta = reinterpret_cast<const BlockMeta*>(x + size_t(2) * run.columns * Rows);
  const int group = run.group, block = run.block, vectors = block / kUnit * Bits;
  const bool wide_scales = run.wide_scales, has_offsets = run.offsets;
  F scales[2] = {}, offsets[2] = {};
  for (int left = run.columns, left_in_group = 0; left > 0; left -= block, meta += Rows) {
    if ((left_in_group -= block) < 0) {
      left_in_group += group;
      load_floats(wide_scales, w, scales);
      ahead.advance(wide_scales);
      if (has_offsets) {
        load_floats(wide_scales, w, offsets);
        ahead.advance(wide_scales);
      }
    }
    typename D::Sum sums[Rows][2];
    QSPEC_UNROLL
    for (int r = 0; r < Rows; r++) sums[r][0] = sums[r][1] = D::start(meta[r].zero);
    // One flat loop, of kTurnPairs pairs a turn: around a nested one, GCC shuffles every sum from
    // register to register.
    int v = 0;
#pragma GCC unroll 1
    do {
      QSPEC_UNROLL
      for (int pair = 0; pair < kTurnPairs; pair++, w += kPair, x += kVectorBytes) {
        ahead.advance();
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
      const bool unit_ends = (v += kTurnPairs) % Bits == 0;
      x += unit_ends * (Rows - 1) * kRowBytes;
      if (unit_ends) {
        QSPEC_UNROLL
        for (int r = 0; r < Rows; r++)
          for (int t = 0; t < 2; t++) sums[r][t] = D::settle(sums[r][t]);
      }
    } while (v < vectors);
    asm("" ::: "memory");  // Or GCC keeps a second copy of the totals on the stack.
    QSPEC_UNROLL
    for (int r = 0; r < Rows; r++) {
      const F scale = splat(meta[r].scale);
      for (int t = 0; t < 2; t++)
        totals[r][t] = fused(to_float(D::finish(sums[r][t])), scales[t] * scale, totals[r][t]);
    }
    if (has_offsets)
      for (int r = 0; r < Rows; r++)
        for (int t = 0; t < 2; t++)
          totals[r][t] = fused(offsets[t], splat(meta[r].sum), totals[r][t]);
  }
}

template <Code Kind, int Rows>
__attribute__((noinline)) void multiply_floats(const Run& run, const char* w, const char* x,
                                               Lookahead ahead, F (*totals)[2]) {
  constexpr int kVectors = Kind == Code::kFloat ? 2 : 1, kColumns = 2 * kTurnPairs / kVectors;
  F sums[Rows][2] = {};
  int done = 0;
#pragma GCC unroll 1
  do {
    QSPEC_UNROLL
    for (int i = 0; i < kColumns; i++, x += 4) {
      if (i * kVectors % 2 == 0) ahead.advance();
      F column[2];
      if constexpr (Kind == Code::kBfloat) {
        for (int t = 0; t < 2; t++, w += sizeof(H)) column[t] = widen_bfloat(load<H>(w));
      } else {
        load_floats(Kind == Code::kFloat, w, column);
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

template <int Rows = kTileRows>
QSPEC_INLINE void multiply_run(int rows, bool wide, const Run& run, const char* w, const char* x,
                               Lookahead ahead, F (*totals)[2]) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_run<Rows - 1>(rows, wide, run, w, x, ahead, totals);
  auto* kernel = multiply_floats<Code::kFloat, Rows>;
  if (run.code == Code::kHalf) kernel = multiply_floats<Code::kHalf, Rows>;
  if (run.code == Code::kBfloat) kernel = multiply_floats<Code::kBfloat, Rows>;
  if (run.code == Code::kInt4)
    kernel = wide ? multiply_codes<4, true, Rows> : multiply_codes<4, false, Rows>;
  if (run.code == Code::kInt8)
    kernel = wide ? multiply_codes<8, true, Rows> : multiply_codes<8, false, Rows>;
  kernel(run, w, x, ahead, totals);
}

void multiply(const LinearJob& job, int tile) {
  const Packed& weights = job.weights;
  const char* w = weights.tile_data[tile];
  const int groups = job.row_groups, step = (kPair + groups - 1) / groups;
  F bias[2] = {};
  if (job.bias) __builtin_memcpy(bias, job.bias + tile * 2 * kLanes, sizeof bias);
  for (int group = 0; group < job.row_groups; group++) {
    const int first = group_start(job, group), rows = group_start(job, group + 1) - first;
    F totals[kTileRows][2];
    for (int r = 0; r < rows; r++) totals[r][0] = bias[0], totals[r][1] = bias[1];
    for (const Run* run = weights.runs; run < weights.runs + weights.run_count; run++) {
      const size_t share = (group * weights.tile_bytes + run->tile_offset) / groups;
      const Lookahead ahead{uintptr_t(w) + (groups > 1 ? weights.tile_bytes : 0) + share, step};
      const char* x = job.prepared + first * weights.row_bytes + rows * run->row_offset;
      multiply_run(rows, job.bits == 16, *run, w + run->tile_offset, x, ahead, totals);
    }
    for (int r = 0; r < rows; r++) {
      float* to = job.target + (first + r) * job.target_stride;
      if (job.epilogue == Epilogue::kGated) {
        store_some(to + tile * kLanes, activate(job.activation, totals[r][0]) * totals[r][1],
                   weights.outputs / 2 - tile * kLanes);
        continue;
      }
      for (int t = 0; t < 2; t++) {
        const int column = (2 * tile + t) * kLanes, count = weights.outputs - column;
        F y = totals[r][t];
        if (job.epilogue == Epilogue::kAdd) y = load_some(to + column, count) + y;
        if (job.epilogue == Epilogue::kGate)
          y = activate(job.activation, load_some(to + column, count)) * y;
        store_some(to + column, y, count);
      }
    }
  }
}
