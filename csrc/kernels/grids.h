// The quantizer's search of one group's grids, as `search_in_arrays` in quantize/grids.py defines it.

// One value for each of some neighbouring outputs. Four vectors hide the latency of a sum.
struct Outputs {
  static constexpr int kVectors = 4, kCount = kVectors * kLanes;
  F at[kVectors];
};
static_assert(Outputs::kCount <= kGridOutputs);

// Adds factors[i] times row i of `rows`, for i from `first` to `end`.
QSPEC_INLINE Outputs add_rows(Outputs sum, const float* factors, const float* rows, int first, int end) {
  for (int i = end - 1; i >= first; i--) {
    QSPEC_UNROLL for (int v = 0; v < Outputs::kVectors; v++) {
      const F row = load<F>(rows + i * Outputs::kCount + v * kLanes);
      sum.at[v] = fused(splat(factors[i]), row, sum.at[v]);
    }
  }
  return sum;
}

void search_grids(const GridJob& job) {
  const int inputs = job.inputs;
  float *const trial = job.scratch, *const best = trial + inputs * Outputs::kCount;
  for (int first = 0; first < job.outputs; first += Outputs::kCount) {
    const size_t bytes = lesser(Outputs::kCount, job.outputs - first) * sizeof(float);
    const auto row_of = [&](const float* table, int row) {
      const float* from = table + size_t(row) * job.outputs + first;
      if (bytes == sizeof(Outputs)) return load<Outputs>(from);
      Outputs some{};
      __builtin_memcpy(&some, from, bytes);
      return some;
    };
    Outputs most{}, scales{};
    for (int grid = 0; grid < job.grids; grid++) {
      const Outputs inverse = row_of(job.inverses, grid), shift = row_of(job.shifts, grid);
      for (int j = inputs - 1; j >= 0; j--) {
        Outputs code = row_of(job.aims, j);
        for (int v = 0; v < Outputs::kVectors; v++)
          code.at[v] = code.at[v] * inverse.at[v] - job.totals[j] * shift.at[v];
        code = add_rows(code, job.recurrence + j * inputs, trial, j + 1, inputs);
        for (F& x : code.at)
          x = (lesser(greater(x, splat(-job.centre)), splat(job.centre - 1)) + kRounder) - kRounder;
        store(trial + j * Outputs::kCount, code);
      }

      Outputs overlap{}, energy{};
      for (int j = 0; j < inputs; j++) {
        const Outputs seen = add_rows({}, job.metric + j * inputs, trial, 0, inputs);
        const Outputs wanted = row_of(job.wanted, j);
        for (int v = 0; v < Outputs::kVectors; v++) {
          overlap.at[v] = fused(seen.at[v], wanted.at[v], overlap.at[v]);
          energy.at[v] = fused(seen.at[v], seen.at[v], energy.at[v]);
        }
      }

      for (int v = 0; v < Outputs::kVectors; v++) {
        const F scale = overlap.at[v] / (energy.at[v] + 1e-30f), explained = overlap.at[v] * scale;
        const I better = grid == 0 ? splat(-1) : I(explained > most.at[v]);
        most.at[v] = better ? explained : most.at[v];
        scales.at[v] = better ? scale : scales.at[v];
        for (int at = v * kLanes; at < inputs * Outputs::kCount; at += Outputs::kCount)
          store(best + at, better ? load<F>(trial + at) : load<F>(best + at));
      }
    }
    for (int j = 0; j < inputs; j++)
      __builtin_memcpy(job.codes + size_t(j) * job.outputs + first, best + j * Outputs::kCount, bytes);
    __builtin_memcpy(job.scales + first, &scales, bytes);
  }
}
