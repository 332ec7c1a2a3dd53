// Weights of fewer than four bits, all through one decoder that gives nibbles of small levels. One
// row is multiplied by them at once. For more, a run of a tile is expanded into the L1 cache, and the
// usual products read it there.

// Takes the bits of `a` where the mask is set, and those of `b` elsewhere.
QSPEC_INLINE U select_bits(uint32_t mask, U a, U b) { return b ^ ((a ^ b) & mask); }
QSPEC_INLINE U shifted(U x, int left) { return left < 0 ? x >> -left : x << left; }

// Decodes kSteppedColumns for one of a tile's two vectors of outputs.
template <int Type>
class CompactDecoder {
 public:
  static constexpr CompactType kType = kCompactTypes[Type];
  static constexpr int kBytes = 2 * kLanes * compact_bytes(kType);  // Both vectors take this many.
  static constexpr int kFloats = 1 + kType.zero_points, kGroupWords = kType.group / 8;

  QSPEC_INLINE CompactDecoder(const Run& run, const char* from, int t)
      : words_(from + kFloats * kPair / 2 + t * sizeof(U)), codebook_(run.codebook) {
    for (int i = 0; i < kFloats; i++)
      bases_[i] = widen(load<H>(from + (2 * i + t) * sizeof(H))) * run.compact_unit;
  }

  // Array 0 holds the scales, and array 1 the zero points. No product here is rounded.
  QSPEC_INLINE F scale(int array, int group) const {
    constexpr int kBits = kType.step_bits, kInWord = 32 / kBits;
    const U steps = word(array * kStepWords + group / kInWord);
    const int place = group % kInWord * kBits;
    if constexpr (kBits == 8) return to_float(I(steps << (24 - place)) >> 24) * bases_[array];
    const U step = kType.index_bits ? (shifted(steps, 1 - place) & 30) | 1 : steps >> place & 15;
    return to_float(I(step)) * bases_[array];
  }

  // Calls take(index, nibbles) for each eight columns in order. A nibble's unused bits may hold
  // anything, since the run's levels repeat.
  template <class Take>
  QSPEC_INLINE void for_each_word(Take take) const {
    QSPEC_UNROLL
    for (int first = 0; first < kPairs; first += kShared) {
      U pairs[kShared];
      if constexpr (kType.index_bits > 0) {
        read_indices(first, pairs);
        for (int i = 0; i < kLead; i++) find_entries(pairs[i]);
      }
      QSPEC_UNROLL
      for (int i = 0; i < kShared; i++) {
        if constexpr (kType.index_bits > 0)
          if (i + kLead < kShared) find_entries(pairs[i + kLead]);
        const auto give = [&](int index, U nibbles) __attribute__((always_inline)) {
          take(index, with_signs(index, nibbles));
        };
        const U both = kType.index_bits ? pairs[i] : word(kFirstCode + i);
        if constexpr (kType.entry_columns == 4) {
          give(first + i, select_bits(0xf0f0, both >> 12, select_bits(0x0f0f0000, both << 12, both)));
        } else if constexpr (kType.entry_columns == 8) {
          give(2 * i, select_bits(0xffff, both, both << 14));
          give(2 * i + 1, select_bits(0xffff, both >> 16, both >> 2));
        } else {
          give(2 * i, both), give(2 * i + 1, both >> 2);
        }
      }
    }
  }

 private:
  static constexpr int kStepWords = kSteppedColumns / kType.group * kType.step_bits / 32;
  static constexpr int kFirstSign = kFloats * kStepWords;
  static constexpr int kFirstCode = kFirstSign + (kType.sign_columns ? 8 / kType.sign_columns : 0);
  // A lane holds a pair of entries, or sixteen plain codes.
  static constexpr int kPairs = kSteppedColumns / (kType.entry_columns == 4 ? 8 : 16);
  static constexpr int kShared = kSharedIndices / 2;
  // Entries are looked up this far ahead, since a vector cannot be loaded from stores that are under way.
  static constexpr int kLead = 3;

  QSPEC_INLINE U word(int index) const { return load<U>(words_ + index * kPair); }

  QSPEC_INLINE U with_signs(int index, U nibbles) const {
    if constexpr (kType.sign_columns == 0) return nibbles;
    const U signs = kType.sign_columns == 1 ? word(kFirstSign + index / 4) << (3 - index % 4)
                                            : U(I(word(kFirstSign) << (31 - index)) >> 31);
    return select_bits(0x88888888, signs, nibbles);
  }

  QSPEC_INLINE void read_indices(int first, U (&pairs)[kShared]) const {
    constexpr int kHighBits = kType.index_bits - 8;
    const int high = kFirstCode + first / kShared * (kHighBits + kShared / 2), low = high + kHighBits;
    QSPEC_UNROLL
    for (int i = 0; i < kShared; i++) {
      pairs[i] = word(low + i / 2) >> i % 2 * 8 & 0x00ff00ff;
      for (int bit = 0; bit < kHighBits; bit++)
        pairs[i] |= shifted(word(high + bit), 8 + bit - i) & 0x01000100u << bit;
    }
  }

  QSPEC_INLINE void find_entries(U& pair) const {
    look_up_entries<kType.index_bits>(codebook_, reinterpret_cast<char*>(&pair));
  }

  const char* words_;
  const uint16_t* codebook_;
  F bases_[kFloats];
};

// Writes a run as small levels with 32-bit scales.
template <int Type>
void expand_codes(const Run& run, const char* from, char* to) {
  using Codes = CompactDecoder<Type>;
  for (int column = 0; column < run.columns; column += kSteppedColumns) {
#pragma GCC unroll 1
    for (int t = 0; t < 2; t++) {
      const Codes codes(run, from, t);
      char* out = to + t * sizeof(U);
      codes.for_each_word([&](int index, U nibbles) __attribute__((always_inline)) {
        for (int array = 0; index % Codes::kGroupWords == 0 && array < Codes::kFloats; array++, out += kPair)
          store(out, codes.scale(array, index / Codes::kGroupWords));
        store(out, nibbles), out += kPair;
      });
    }
    from += Codes::kBytes, to += 2 * kLanes * expanded_bytes(Codes::kType);
  }
}

// Inlined, its branch would make the compiler copy the whole of the loop that calls it.
template <int Count>
__attribute__((noinline)) void fetch_ahead(Lookahead& ahead) {
  for (int i = 0; i < Count; i++) ahead.advance();
}

// The same sums as those of `multiply_codes` on the expanded run, in fewer instructions.
template <int Type, bool Wide>
void multiply_one_row(const Run& shared, const char* from, const char* x, F (&totals)[2]) {
  using Codes = CompactDecoder<Type>;
  using D = Dot<Decoder<kSmallLevels>::kBits, Wide, 1>;
  constexpr int kColumnBytes = Wide ? 2 : 1;
  constexpr int kFetchWords = 4, kFetchTurns = 2 * kSteppedColumns / 8 / kFetchWords;
  constexpr int kFetches = Codes::kBytes / (kFetchTurns * kPair) + 1;
  const Run run = shared;
  const BlockMeta* metas = metas_of(x, run, 1);
  Lookahead ahead{uintptr_t(from), Codes::kBytes / (kFetchTurns * kFetches) + 1, false};
  for (int column = 0; column < run.columns; column += kSteppedColumns) {
#pragma GCC unroll 1
    for (int t = 0; t < 2; t++) {
      const Codes codes(run, from, t);
      F total = totals[t];
      typename D::Sum sum{};
      asm("" : "+r"(x), "+r"(metas));  // Or GCC copies the row to the stack, to read it for both vectors.
      codes.for_each_word([&](int index, U nibbles) __attribute__((always_inline)) {
        const int group = index / Codes::kGroupWords;
        const BlockMeta& meta = metas[group];
        if (index % kFetchWords == 0) fetch_ahead<kFetches>(ahead);
        if (index % Codes::kGroupWords == 0) sum = D::start(meta.zero[0]);
        for (int half = 0; half < 2; half++) {
          const I levels = look_up(run.levels, I(nibbles >> 4 * half & 0x0f0f0f0f));
          for (int step = 0; step < D::kSteps; step++) {
            const int first = 8 * index + 4 * half + 4 * step / D::kSteps;
            sum = D::add(sum, D::unpack(levels, step), D::fetch(x + first * kColumnBytes));
          }
        }
        if ((index + 1) % Codes::kGroupWords) return;
        const F scales = codes.scale(0, group), zero_points = codes.scale(Codes::kFloats - 1, group);
        total = add_block<Codes::kType.zero_points>(total, D::finish(sum), scales, zero_points, meta);
      });
      totals[t] = total;
    }
    from += Codes::kBytes, x += kSteppedColumns * kColumnBytes, metas += kSteppedColumns / Codes::kType.group;
  }
}

using AllCompactTypes = std::make_integer_sequence<int, kCompactTypeCount>;

template <int... Types>
QSPEC_INLINE auto expander_for(const Run& run, std::integer_sequence<int, Types...>) {
  static constexpr decltype(&expand_codes<0>) kAll[] = {expand_codes<Types>...};
  return kAll[run.compact_type];
}

template <int... Types>
QSPEC_INLINE auto one_row_kernel_for(const Run& run, bool wide, std::integer_sequence<int, Types...>) {
  using Kernel = void (*)(const Run&, const char*, const char*, F (&)[2]);
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
  static constexpr Kernel kAll[][2] = {{multiply_one_row<Types, false>, multiply_one_row<Types, true>}...};
#else
  // The portable products take so long that these would only add to the time to compile.
  static constexpr Kernel kAll[kCompactTypeCount][2] = {};
#endif
  return kAll[run.compact_type][wide];
}

void expand(const Run& run, const char* from, char* to) { expander_for(run, AllCompactTypes{})(run, from, to); }

// Each expansion serves this many row groups.
constexpr int kGroupsAtOnce = 96 / kMostRows;

// As `multiply` does for other weights.
void multiply_compact(const LinearJob& job, int tile) {
  const Packed& weights = job.weights;
  const CompactType& type = kCompactTypes[weights.runs->compact_type];
  const bool wide = as_words(job, *weights.runs, 1);
  const auto one_row = job.rows == 1 ? one_row_kernel_for(*weights.runs, wide, AllCompactTypes{}) : nullptr;
  alignas(64) char expanded[2 * kLanes * kExpandedLaneBytes];
  F totals[kGroupsAtOnce][kMostRows][2];
  for (int first = 0; first < job.row_groups; first += kGroupsAtOnce) {
    const int count = lesser(kGroupsAtOnce, job.row_groups - first);
    RowGroup groups[kGroupsAtOnce];
    for (int i = 0; i < count; i++) {
      groups[i] = row_group(job, first + i);
      start_totals(job, tile, groups[i].rows, totals[i]);
      claim_outputs(job, tile, groups[i]);
    }
    // The products read more bytes than memory holds, so they fetch ahead in smaller steps.
    const int step = kPair * compact_bytes(type) / (expanded_bytes(type) * count) + 1;
    for (const Run* run = weights.runs; run < weights.runs + weights.run_count; run++) {
      const char* from = weights.tile_data[tile] + run->tile_offset;
      if (one_row) {
        one_row(*run, from, groups[0].prepared(job, *run), totals[0][0]);
        continue;
      }
      expand(*run, from, expanded);
      const size_t bytes = 2 * kLanes * compact_bytes(type) * (run->columns / kSteppedColumns);
      for (int i = 0; i < count; i++) {
        const RowGroup group = groups[i];
        const Streams streams{expanded, nullptr, {uintptr_t(from) + i * bytes / count, step}, {}};
        const RunKernel kernel = kernel_for(run->type, group.rows, as_words(job, *run, group.rows), AllTypes{});
        kernel(*run, streams, group.prepared(job, *run), totals[i]);
      }
    }
    for (int i = 0; i < count; i++)
      for (int r = 0; r < groups[i].rows; r++) store_outputs(job, tile, groups[i].first + r, totals[i][r]);
  }
}
