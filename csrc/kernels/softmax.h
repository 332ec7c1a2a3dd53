// One query's softmax over one span: from its scores to the 16-bit weights that mix the values.

// The most that one weight may be, so that attention_crossed.h can add a value to it in 16 bits.
constexpr float kLargestWeight = 32767 - kLargestValue;
// The most that all those of a span may be: times kLargestValue, that fits 32 bits.
constexpr float kSpanWeight = 262000;
static_assert(kPageTokens == kSumLanes);

// Hides what a query may not see.
QSPEC_INLINE void mask_scores(const AttendJob& job, const Span& span, int pages, int query,
                              float* scores) {
  const int last = newest_seen(job, query), first = oldest_seen(job, position_of(job, query));
  const auto hide = [&](int page) {
    for (int lane = 0; lane < kPageTokens; lane += kLanes) {
      const U distance = U(span.first_token[page] + lane + lane_numbers(Lanes{}) - first);
      float* at = scores + page * kPageTokens + lane;
      store(at, distance <= uint32_t(last - first) ? load<F>(at) : splat(-kInfinity));
    }
  };
  for (int page = 0; page < pages && span.first_token[page] < first; page++) hide(page);
  for (int page = pages - 1; page >= 0 && span.first_token[page] + kPageTokens > last + 1; page--)
    hide(page);
  for (int i = 0; span.visible && i < pages * kPageTokens; i += kLanes) {
    const I seen = splat(span.visible[i / kPageTokens] >> i % kPageTokens) >> lane_numbers(Lanes{}) & 1;
    store(scores + i, seen != 0 ? load<F>(scores + i) : splat(-kInfinity));
  }
}

template <int Step>
QSPEC_INLINE float best_score(const float* scores, int pages) {
  F top[Step * kPageVectors];
  for (F& each : top) each = splat(-kInfinity);
  for (int page = 0; page < pages; page += Step) {
    QSPEC_UNROLL
    for (int v = 0; v < Step * kPageVectors; v++)
      top[v] = greater(top[v], load<F>(scores + page * kPageTokens + v * kLanes));
  }
  QSPEC_UNROLL
  for (int v = 1; v < Step * kPageVectors; v++) top[0] = greater(top[0], top[v]);
  return greater(max_of(top[0]), -3e38f);
}

// Turns the scores into unnormalised weights times the values' scales, Step pages at a time.
// Returns the step to which they can be rounded.
template <int Step, bool Scored>
QSPEC_INLINE float weigh(const Span& span, int pages, float maximum, float factor, float* scores,
                         float* extra) {
  constexpr int kVectors = Step * kPageVectors;
  for (int page = 0; Scored && page < kSpanPages; page++) extra[page] = 0;
  PartialSums total, scaled_total;
  F largest{};
#pragma GCC unroll 1
  for (int page = 0; page < pages; page += Step) {
    const int first = page * kPageTokens;
    F powers[kVectors], exponents[kVectors];
    QSPEC_UNROLL
    for (int v = 0; v < kVectors; v++) powers[v] = load<F>(scores + first + v * kLanes) - maximum;
    rough_exp2_of(powers, exponents, factor);
    PartialSums masses[Step];
    QSPEC_UNROLL
    for (int v = 0; v < kVectors; v++) {
      // Hidden slots may hold any scale, even NaN. A NaN that is seen must stay.
      const auto counts = ~(exponents[v] < kLeastExponent);
      const F weight = counts ? powers[v] : F{};
      const F scaled = counts ? weight * load<F>(span.value_scales + first + v * kLanes) : F{};
      store(scores + first + v * kLanes, scaled);
      total.at[v % kPageVectors] += masses[v / kPageVectors].at[v % kPageVectors] = weight;
      scaled_total.at[v % kPageVectors] += scaled;
      largest = greater(largest, scaled);
    }
    for (int i = 0; Scored && i < Step; i++) extra[span.skipped + page + i] = masses[i].total();
  }
  extra[kMaximumAt] = maximum * factor;
  extra[kSumAt] = total.total();
  const float for_largest = max_of(largest) * (1 / kLargestWeight);
  return greater(1e-35f, greater(for_largest, scaled_total.total() * (1 / kSpanWeight)));
}

// The low half of each lane of two vectors.
template <int... L>
QSPEC_INLINE U low_words(U a, U b, std::integer_sequence<int, L...>) {
  typedef uint16_t Halves __attribute__((vector_size(sizeof(U))));
#ifdef __clang__
  return U(__builtin_shufflevector(Halves(a), Halves(b), (2 * L)...));
#else
  return U(__builtin_shuffle(Halves(a), Halves(b), Halves{(2 * L)...}));
#endif
}

QSPEC_INLINE void round_weights(const float* scaled, int pages, float step, int16_t* weights) {
  const F inverse = splat(1 / step);
  const auto rounded = [&](int i) { return U(fused(load<F>(scaled + i), inverse, splat(kRounder))); };
  constexpr auto kWords = std::make_integer_sequence<int, 2 * kLanes>{};
  int i = 0;
  for (; i + 2 * kLanes <= pages * kPageTokens; i += 2 * kLanes)
    store(weights + i, low_words(rounded(i), rounded(i + kLanes), kWords));
  if (i < pages * kPageTokens) store(weights + i, __builtin_convertvector(rounded(i), H));
}

// What a tile of queries holds between its two products.
struct QueryTile {
  static constexpr int kMostQueries = 12;  // A crossed tile has this many.
  alignas(64) float scores[kMostQueries][kSpanTokens];
  alignas(64) int16_t weights[kMostQueries][kSpanTokens];
  float *out[kMostQueries], steps[kMostQueries];
  int first, count, pages;
};

// Takes each query of a tile from its scores to its weights and their step.
template <bool WholeSpan>
__attribute__((noinline)) void weigh_tile(const AttendJob& job, const Queries& queries,
                                          const Span& span, int index, QueryTile& tile) {
  // A vector on its way through rough_exp2_of takes four registers.
  constexpr int kStep = WholeSpan ? kRegisters / 4 / kPageVectors : 1;
  const int pages = WholeSpan ? kSpanPages : tile.pages;
  float maxima[QueryTile::kMostQueries];
  const int last_token = pages ? span.first_token[pages - 1] + kPageTokens - 1 : 0;
  const bool hides = span.visible || last_token > newest_seen(job, tile.first) ||
                     span.first_token[0] < oldest_seen(job, position_of(job, tile.first + tile.count - 1));
  for (int q = 0; hides && q < tile.count; q++)
    mask_scores(job, span, pages, tile.first + q, tile.scores[q]);
  // Each stage ends by reducing a vector, which takes long. The next query's work hides that.
  for (int q = 0; q < tile.count; q++) maxima[q] = best_score<kStep>(tile.scores[q], pages);
  for (int q = 0; q < tile.count; q++) {
    const int query = tile.first + q;
    tile.out[q] = partial_of(job, index, query);
    float *scores = tile.scores[q], *extra = tile.out[q] + job.heads.padded_dim;
    const float factor = queries.factors[query];
    tile.steps[q] = job.scores && query >= job.first_scored_query
                        ? weigh<1, true>(span, pages, maxima[q], factor, scores, extra)
                        : weigh<kStep, false>(span, pages, maxima[q], factor, scores, extra);
  }
  for (int q = 0; q < tile.count; q++) round_weights(tile.scores[q], pages, tile.steps[q], tile.weights[q]);
}
