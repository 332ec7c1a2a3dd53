// Many rows of 4-bit weights without VNNI. Every vector pipe is then busy with products and their
// sums, so unpacking costs its full share of the time, and sixteen registers cannot spread it over
// more than five rows. Here a part of a tile is unpacked once, into the L1 cache, for all row groups.

constexpr int kUnpackedBytes = 16 << 10;  // Half of the smallest L1 cache.
constexpr int kUnpackedGroups = 32;       // The most row groups that one unpacking serves.

QSPEC_INLINE bool unpacks_once(const LinearJob& job) {
  return kPairsOnly && job.row_groups >= 3 && job.weights.run_count == 1 && job.weights.runs->type == kInt4;
}

template <bool Wide>
struct Unpacked {
  using D = Dot<4, Wide, kMostRows>;
  static constexpr int kBytes = Wide ? 2 : 1, kUnitSteps = kUnit / 8 * D::kSteps;
  static constexpr int kColumns = kUnpackedBytes / (2 * kLanes * kBytes);

  int blocks;
  F scales[kColumns / kUnit][2], zero_points[kColumns / kUnit][2];  // For each block.
  I weights[kColumns / kUnit * kUnitSteps][2];                      // For each step.

  void fill(const Run& run, int first, GroupScales& group, Streams& in) {
    blocks = lesser(kColumns, run.columns - first) / run.block;
    I(*to)[2] = weights;
    for (int block = 0; block < blocks; block++) {
      if (const int column = first + block * run.block; column % run.group == 0) group.next(run, column, in);
      for (int t = 0; t < 2; t++) scales[block][t] = group.scales[t], zero_points[block][t] = group.zero_points[t];
      const char *from = in.first, *end = from + run.block * kLanes;
      for (; from < end; from += kPair, to += D::kSteps)
        for (int t = 0; t < 2; t++) {
          const I packed = load<I>(from + t * sizeof(I));
          QSPEC_UNROLL
          for (int step = 0; step < D::kSteps; step++) to[step][t] = D::unpack(packed, step);
        }
      in.first = end;
    }
  }

  template <int Rows = kMostRows>
  __attribute__((noinline)) void multiply(const Run& run, int rows, const char* x, const BlockMeta* meta,
                                          F (*totals)[2]) const {
    if constexpr (Rows > kMostRows * 2 / 3)  // Where there are three groups, none has fewer.
      if (rows < Rows) return multiply<Rows - 1>(run, rows, x, meta, totals);
    const I(*w)[2] = weights;
    for (int block = 0; block < blocks; block++, meta += Rows) {
      typename D::Sum sums[Rows][2];
      QSPEC_UNROLL
      for (int r = 0; r < Rows; r++) sums[r][0] = sums[r][1] = D::start(meta[r].zero[0]);
      const char* end = x + Rows * run.block * kBytes;
      do {
        QSPEC_UNROLL
        for (int step = 0; step < kUnitSteps; step++, w++) {
          const I first = (*w)[0], second = (*w)[1];
          QSPEC_UNROLL
          for (int r = 0; r < Rows; r++) {
            const auto inputs = D::fetch(x + r * kUnit * kBytes + 4 * step);
            sums[r][0] = D::add(sums[r][0], first, inputs);
            sums[r][1] = D::add(sums[r][1], second, inputs);
          }
        }
      } while ((x += Rows * kUnit * kBytes) < end);
      const I own[2] = {};
      const F scale[2] = {scales[block][0], scales[block][1]};  // Copies need no reading after each store.
      const F zero_point[2] = {zero_points[block][0], zero_points[block][1]};
      add_sums<D, sums_in_words(4, Wide)>(run, has_zero_points(run), sums, own, scale, zero_point, meta, totals);
    }
  }
};

template <bool Wide>
void multiply_unpacked(const LinearJob& job, int tile) {
  const Run& run = *job.weights.runs;
  Unpacked<Wide> part;
  F totals[kUnpackedGroups][kMostRows][2];
  for (int first_group = 0; first_group < job.row_groups; first_group += kUnpackedGroups) {
    const int groups = lesser(kUnpackedGroups, job.row_groups - first_group);
    RowGroup rows[kUnpackedGroups];
    for (int i = 0; i < groups; i++) {
      rows[i] = row_group(job, first_group + i);
      start_totals(job, tile, rows[i].rows, totals[i]);
      claim_outputs(job, tile, rows[i]);
    }
    Streams in = streams_of(job, tile, run, 0, 1);
    GroupScales scales;
    for (int column = 0; column < run.columns; column += part.kColumns) {
      const char* from = in.first;
      part.fill(run, column, scales, in);
      // The row groups share the fetching of the same part of the next tile.
      const int share = int(in.first - from) / groups + 1;
      for (int i = 0; i < groups; i++) {
        fetch_lines(from + job.weights.tile_bytes + i * share, share, true);
        const char* x = rows[i].prepared(job, run);
        const BlockMeta* meta = metas_of(x, run, rows[i].rows) + column / run.block * rows[i].rows;
        part.multiply(run, rows[i].rows, x + column * rows[i].rows * part.kBytes, meta, totals[i]);
      }
    }
    for (int i = 0; i < groups; i++)
      for (int r = 0; r < rows[i].rows; r++) store_outputs(job, tile, rows[i].first + r, totals[i][r]);
  }
}
