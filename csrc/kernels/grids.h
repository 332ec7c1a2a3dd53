// The quantizer's search of one group's grids, as `search_in_arrays` in quantize/grids.py defines it.

// One value for each of some neighbouring outputs. Four vectors hide the latency of a sum.
struct Outputs {
  static constexpr int kVectors = 4, kCount = kVectors * kLanes;
  F at[kVectors];
};
static_assert(Outputs::kCount <= kGridOutputs);

QSPEC_INLINE void add_times(Outputs& sum, float factor, const Outputs& row) {
  QSPEC_UNROLL for (int v = 0; v < Outputs::kVectors; v++) {
    sum.at[v] = fused(splat(factor), row.at[v], sum.at[v]);
  }
}

QSPEC_INLINE Outputs load_outputs(const float* from) {
  Outputs row;
  QSPEC_UNROLL for (int v = 0; v < Outputs::kVectors; v++) row.at[v] = load<F>(from + v * kLanes);
  return row;
}

void search_grids(const GridJob& job) {
  const int inputs = job.inputs;
  float *const trial = job.scratch, *const best = trial + inputs * Outputs::kCount;
  float *const weighed = best + inputs * Outputs::kCount, *const goals = weighed + inputs * Outputs::kCount;
  for (int first = 0; first < job.outputs; first += Outputs::kCount) {
    const size_t bytes = lesser(Outputs::kCount, job.outputs - first) * sizeof(float);
    const auto row_of = [&](const float* table, int row) {
      const float* from = table + size_t(row) * job.outputs + first;
      if (bytes == sizeof(Outputs)) return load_outputs(from);
      Outputs some{};
      __builtin_memcpy(&some, from, bytes);
      return some;
    };
    // The weighed weights, less their part along the level, are what the scaled codes should come to.
    Outputs part{};
    for (int j = 0; j < inputs; j++) add_times(part, job.level[j] * job.pivots[j], row_of(job.aims, j));
    for (int j = 0; j < inputs; j++) {
      Outputs goal{};
      add_times(goal, job.pivots[j], row_of(job.aims, j));
      add_times(goal, -job.level[j], part);
      store(goals + j * Outputs::kCount, goal);
    }

    Outputs most{}, scales{};
    for (int grid = 0; grid < job.grids; grid++) {
      const Outputs inverse = row_of(job.inverses, grid), shift = row_of(job.shifts, grid);
      Outputs along{};
      // What the later codes feed into an aim is also all that weighing its code needs of them.
      const auto choose = [&](int j, const Outputs& fed) __attribute__((always_inline)) {
        Outputs code = row_of(job.aims, j);
        QSPEC_UNROLL for (int v = 0; v < Outputs::kVectors; v++) {
          const F aim = fused(code.at[v], inverse.at[v], fed.at[v]) - job.totals[j] * shift.at[v];
          code.at[v] = (lesser(greater(aim, splat(-job.centre)), splat(job.centre - 1)) + kRounder) - kRounder;
          const F seen = (code.at[v] - fed.at[v]) * job.pivots[j];
          along.at[v] = fused(splat(job.level[j]), seen, along.at[v]);
          store(trial + j * Outputs::kCount + v * kLanes, code.at[v]);
          store(weighed + j * Outputs::kCount + v * kLanes, seen);
        }
        return code;
      };
      // Two inputs at a time share their loads.
      for (int j = inputs - 1; j > 0; j -= 2) {
        const float *const upper = job.recurrence + j * inputs, *const lower = upper - inputs;
        Outputs fed_upper{}, fed_lower{};
        for (int i = inputs - 1; i > j; i--) {
          const Outputs later = load_outputs(trial + i * Outputs::kCount);
          add_times(fed_upper, upper[i], later);
          add_times(fed_lower, lower[i], later);
        }
        add_times(fed_lower, lower[j], choose(j, fed_upper));
        choose(j - 1, fed_lower);
      }

      Outputs overlap{}, energy{};
      for (int j = 0; j < inputs; j++) {
        Outputs seen = load_outputs(weighed + j * Outputs::kCount);
        add_times(seen, -job.level[j], along);
        const Outputs wanted = load_outputs(goals + j * Outputs::kCount);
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
