// The linear kernels on AMX. One instruction multiplies 16 rows by 16 outputs over a block of 64
// columns. Its sums are VNNI's, and they are scaled in the same order, so the bits are the same.
// "Tile" is Intel's word for a matrix register here, and ours for 32 outputs only in `multiply`.
namespace amx {

constexpr int kRows = 16, kColumns = 64;  // The most that a register holds.
// With fewer rows, the way of codes and sums through memory costs more than the products save.
constexpr int kFewestRows = 8;
// This many blocks, which stay in the L1 cache of 48 KiB, are decoded once for this many row groups.
constexpr int kChunkBlocks = 12, kChunkGroups = 8;

// The registers: two vectors of outputs, and the low and high bytes of activations.
enum Register { kSums0, kSums1, kHighSums0, kHighSums1, kInputs, kHighInputs, kWeights0, kWeights1 };

// A smaller block would take as long as a whole one, and VNNI is then as fast.
bool suits(const LinearJob& job) {
  for (const Run* run = job.weights.runs; run < job.weights.runs + job.weights.run_count; run++)
    if (is_float(kWeightTypes[run->type]) || run->block != kColumns) return false;
  return job.rows >= kFewestRows && !job.weights.compact;
}

LinearJob for_vnni(LinearJob job) {
  job.row_groups = (job.rows + kMostRows - 1) / kMostRows;
  return job;
}

// A row group holds [block][low, high][row][column] bytes, and then its BlockMetas as for a Dot.
// A 16-bit code is 256 * high + low, with both signed. Narrower codes have no high bytes.
void prepare(const LinearJob& job, int row, float* x) {
  if (!suits(job)) return kAvx512.linear.prepare(for_vnni(job), row, x);
  const float factor = transform_row(job, row, x);
  const RowGroup group = group_of_row(job, row);
  const size_t plane_bytes = size_t(group.rows) * kColumns;
  const bool wide = job.bits == 16;
  for (const Run* run = job.weights.runs; run < job.weights.runs + job.weights.run_count; run++) {
    char* to = group.prepared(job, *run) + (row - group.first) * kColumns;
    BlockMeta* meta = metas_of(group.prepared(job, *run), *run, group.rows) + (row - group.first);
    for (int column = 0; column < run->columns; column += kColumns, x += kColumns, meta += group.rows) {
      *meta = round_block(*run, x, factor, code_limit(job, *run), [&](int i, I codes) {
        store(to + i, __builtin_convertvector(codes, B));
        if (wide) store(to + plane_bytes + i, __builtin_convertvector((codes + 128) >> 8, B));
      });
      to += plane_bytes << wide;
    }
  }
}

// One block of weights. A vector of four codes to a lane is one row of a register as it is.
struct Block {
  I codes[2][kColumns / 4];
  F scales[2], zero_points[2];
};

// Takes the centre off the codes, which spares adding BlockMeta::zero to every sum.
template <int Type>
QSPEC_INLINE void decode(const Run& run, Streams& in, Decoder<Type>& codes, Block& block) {
  using Codes = Decoder<Type>;
  using Unpacker = ByteDot<Codes::kBits>;
  const __m512i centre = _mm512_set1_epi8(char(run.centre));
  codes.start_block(in);
  int row = 0;
  QSPEC_UNROLL
  for (int stored = 0; stored < kColumns / Codes::kColumns; stored++) {
    codes.next(in);
    QSPEC_UNROLL
    for (int half = 0; half < Codes::kVectors; half++) {
      const I decoded[2] = {codes.decode(run, 0, half), codes.decode(run, 1, half)};
      QSPEC_UNROLL
      for (int step = 0; step < Unpacker::kSteps; step++, row++)
        for (int t = 0; t < 2; t++)
          block.codes[t][row] = I(_mm512_sub_epi8(__m512i(Unpacker::unpack(decoded[t], step)), centre));
    }
  }
}

QSPEC_INLINE void multiply_block(const Block& block, const char* x, int rows, bool wide) {
  zero_tile<kSums0>(), zero_tile<kSums1>();
  stream_tile<kInputs>(x, kColumns);
  load_tile<kWeights0>(block.codes[0], sizeof(I));
  add_tile_products<kSums0, kInputs, kWeights0>();
  load_tile<kWeights1>(block.codes[1], sizeof(I));
  add_tile_products<kSums1, kInputs, kWeights1>();
  if (!wide) return;
  zero_tile<kHighSums0>(), zero_tile<kHighSums1>();
  stream_tile<kHighInputs>(x + rows * kColumns, kColumns);
  add_tile_products<kHighSums0, kHighInputs, kWeights0>();
  add_tile_products<kHighSums1, kHighInputs, kWeights1>();
}

struct Sums {
  I low[2][kRows], high[2][kRows];

  QSPEC_INLINE void take(bool wide) {
    store_tile<kSums0>(low[0], sizeof(I)), store_tile<kSums1>(low[1], sizeof(I));
    if (wide) store_tile<kHighSums0>(high[0], sizeof(I)), store_tile<kHighSums1>(high[1], sizeof(I));
  }
};

template <bool Wide, bool WithZeroPoints>
void add_stored_sums(const Sums& sums, const Block& block, const BlockMeta* meta, int rows, F (*totals)[2]) {
  const F scales[2] = {block.scales[0], block.scales[1]};
  const F zero_points[2] = {block.zero_points[0], block.zero_points[1]};
#pragma GCC unroll 4
  for (int r = 0; r < rows; r++) {
    const BlockMeta row = meta[r];
    for (int t = 0; t < 2; t++) {
      const I sum = Wide ? sums.low[t][r] + sums.high[t][r] * 256 : sums.low[t][r];
      totals[r][t] = add_block<WithZeroPoints>(totals[r][t], sum, scales[t], zero_points[t], row);
    }
  }
}

// Adds one run's products to the totals of the row groups from `first_group` to `end_group`.
template <int Type>
void multiply_run(const LinearJob& job, const Run& run, Streams in, int first_group, int end_group,
                  F (*totals)[kRows][2]) {
  const bool wide = job.bits == 16;
  const auto add = has_zero_points(run) ? (wide ? add_stored_sums<true, true> : add_stored_sums<false, true>)
                                        : (wide ? add_stored_sums<true, false> : add_stored_sums<false, false>);
  in.ahead.quick = in.second_ahead.quick = false;
  GroupScales scales;
  Decoder<Type> codes;
  Block blocks[kChunkBlocks];
  Sums sums[2];
  for (int first = 0; first < run.columns / kColumns; first += kChunkBlocks) {
    const int count = lesser(kChunkBlocks, run.columns / kColumns - first);
    for (int index = first_group; index < end_group; index++) {
      const RowGroup group = row_group(job, index);
      const size_t block_bytes = size_t(group.rows) * kColumns << wide;
      const char* x = group.prepared(job, run) + first * block_bytes;
      const BlockMeta* meta = metas_of(group.prepared(job, run), run, group.rows) + first * group.rows;
      // Decoding, multiplying and scaling run a block apart, so that none waits for another's stores.
      for (int at = -1; at <= count; at++) {
        const bool multiplies = at >= 0 && at < count;
        if (index == first_group && at + 1 < count) {
          Block& next = blocks[at + 1];
          if (const int column = (first + at + 1) * kColumns; column % run.group == 0) scales.next(run, column, in);
          for (int t = 0; t < 2; t++) next.scales[t] = scales.scales[t], next.zero_points[t] = scales.zero_points[t];
          decode(run, in, codes, next);
        }
        if (multiplies) multiply_block(blocks[at], x + at * block_bytes, group.rows, wide);
        if (at > 0)
          add(sums[(at - 1) % 2], blocks[at - 1], meta + (at - 1) * group.rows, group.rows, totals[index - first_group]);
        if (multiplies) sums[at % 2].take(wide);
      }
    }
  }
}

template <int Type = 0>
QSPEC_INLINE auto kernel_for(int type) -> decltype(&multiply_run<kInt4>) {
  if constexpr (Type < kWeightTypeCount) {
    if constexpr (!is_float(kWeightTypes[Type]))
      if (type == Type) return multiply_run<Type>;
    return kernel_for<Type + 1>(type);
  }
  __builtin_unreachable();
}

// Groups differ by one row at most. For a shorter one, a register's last row holds whatever follows
// in the group's memory, which is codes or BlockMetas, and its sums are not used.
QSPEC_INLINE void configure_for(const LinearJob& job) {
  TileConfig config{};
  config.palette = 1;
  for (int tile = kSums0; tile <= kWeights1; tile++) {
    config.row_bytes[tile] = sizeof(I);
    config.rows[tile] = tile < kWeights0 ? (job.rows + job.row_groups - 1) / job.row_groups : kColumns / 4;
  }
  configure_tiles(config);
}

void multiply(const LinearJob& job, int tile) {
  if (!suits(job)) return kAvx512.linear.multiply(for_vnni(job), tile);
  // The configuration is the thread's, and another library on it, such as PyTorch, may change it.
  configure_for(job);
  for (int first = 0; first < job.row_groups; first += kChunkGroups) {
    const int end = lesser(first + kChunkGroups, job.row_groups);
    F totals[kChunkGroups][kRows][2];
    for (int index = first; index < end; index++) {
      start_totals(job, tile, kRows, totals[index - first]);
      claim_outputs(job, tile, row_group(job, index));
    }
    for (const Run* run = job.weights.runs; run < job.weights.runs + job.weights.run_count; run++)
      kernel_for(run->type)(job, *run, streams_of(job, tile, *run, 0, 1), first, end, totals);
    for (int index = first; index < end; index++) {
      const RowGroup group = row_group(job, index);
      for (int r = 0; r < group.rows; r++) store_outputs(job, tile, group.first + r, totals[index - first][r]);
    }
  }
  release_tiles();  // Or the system saves 8 KiB of registers at every switch of threads.
}

}  // namespace amx
