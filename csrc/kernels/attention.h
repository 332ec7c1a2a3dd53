// Attention over one span of pages, and the merge of spans. Spans start at fixed positions and
// every sum runs in token order, so prefill, verify and decode give a row the same bits.

constexpr int kSpanTokens = kSpanPages * kPageTokens;
constexpr int kPageVectors = kPageTokens / kLanes;
// How many vectors of sums each of so many queries can keep in registers.
constexpr int vectors_for(int queries) { return 5 * queries < kRegisters ? 4 : 2; }
// The odd line keeps the queries of a tile out of each other's cache sets.
constexpr int kQueryStride = kMaxHeadDim + 16;
constexpr int kMaximumAt = kSpanPages, kSumAt = kSpanPages + 1;

struct Span {
  int skipped, count, next_count;  // Skipped pages lie behind the window, and may have been freed.
  int first_token[kSpanPages];
  const uint16_t *keys[kSpanPages], *values[kSpanPages], *next_keys[kSpanPages];
};

QSPEC_INLINE int listed_page(const AttendJob& job, int entry) {
  return entry < job.block_count ? job.blocks[entry] : job.tail + entry - job.block_count;
}
QSPEC_INLINE int position_of(const AttendJob& job, int query) {
  return job.start + (job.first_query + query) / (job.heads.count / job.heads.kv_count);
}
QSPEC_INLINE size_t offset_of(const AttendJob& job, int query, size_t stride) {
  const int group = job.heads.count / job.heads.kv_count, index = job.first_query + query;
  return index / group * stride + index % group * job.heads.dim;
}
QSPEC_INLINE float* partial_of(const AttendJob& job, int span, int query) {
  return job.partials +
         (size_t(span) * job.query_count + query) * (job.heads.padded_dim + kPartialExtra);
}
QSPEC_INLINE int oldest_seen(const AttendJob& job, int position) {
  return greater(job.window ? position - job.window + 1 : 0, lesser(job.first_position, position));
}

// Adds each query's factor times each cached vector. Whichever are fewer are held, and the others
// pass through one register, which is all that AVX2's sixteen leave.
template <int Queries, int Vectors, class Locate>
QSPEC_INLINE void accumulate(F (&sums)[Queries][Vectors], const float* factors, int stride,
                             Locate vector) {
  constexpr bool kByVector = Queries < Vectors;
  F factor[Queries], cached[Vectors];
  QSPEC_UNROLL
  for (int outer = 0; outer < (kByVector ? Vectors : Queries); outer++) {
    QSPEC_UNROLL
    for (int inner = 0; inner < (kByVector ? Queries : Vectors); inner++) {
      const int q = kByVector ? inner : outer, v = kByVector ? outer : inner;
      if (q == 0) cached[v] = widen(load<H>(vector(v)));
      if (v == 0) factor[q] = splat(factors[q * stride]);
      sums[q][v] = fused(cached[v], factor[q], sums[q][v]);
    }
  }
}

template <int Queries>
__attribute__((noinline)) void score_keys(const Span& span, int pages, int dim,
                                          const float* queries, Fetcher ahead,
                                          float (*scores)[kSpanTokens]) {
  constexpr int kVectors = vectors_for(Queries), kSetPages = kVectors / kPageVectors;
  for (int page = 0; page < pages; page += kSetPages) {
    const uint16_t* keys[kSetPages];
    for (int i = 0; i < kSetPages; i++) keys[i] = span.keys[lesser(page + i, pages - 1)];
    F sums[Queries][kVectors] = {};
    int d = 0;
    do {
      ahead.advance(kVectors);
      accumulate(sums, queries + d, kQueryStride, [&](int v) {
        return keys[v / kPageVectors] + d * kPageTokens + v % kPageVectors * kLanes;
      });
    } while (++d < dim);
    QSPEC_UNROLL
    for (int q = 0; q < Queries; q++)
      for (int v = 0; v < kVectors; v++)
        store(scores[q] + page * kPageTokens + v * kLanes, sums[q][v]);
  }
}

// Turns one query's scores into unnormalised weights, zero outside what it may see.
void weigh(const AttendJob& job, const Span& span, int pages, int query, float* scores,
           float* extra) {
  const int last = position_of(job, query), first = oldest_seen(job, last);
  F top = splat(-kInfinity);
  for (int v = 0; v < pages * kPageVectors; v++) {
    const int token = span.first_token[v / kPageVectors] + v % kPageVectors * kLanes;
    F x = load<F>(scores + v * kLanes);
    if (token < first || token + kLanes - 1 > last) {
      const U distance = U(token + lane_numbers(Lanes{}) - first);
      x = distance <= uint32_t(last - first) ? x : splat(-kInfinity);
      store(scores + v * kLanes, x);
    }
    top = greater(top, x);
  }
  const float maximum = greater(max_of(top), -3e38f), factor = job.factor;
  const bool scored = job.scores && query >= job.first_scored_query;
  for (int page = 0; scored && page < kSpanPages; page++) extra[page] = 0;
  F total{};
  for (int page = 0; page < pages; page++) {
    F mass{};
    for (int v = page * kPageVectors; v < (page + 1) * kPageVectors; v++) {
      const F weight = exp2_of((load<F>(scores + v * kLanes) - maximum) * factor);
      store(scores + v * kLanes, weight);
      mass += weight;
    }
    total += mass;
    if (scored) extra[span.skipped + page] = sum_of(mass);
  }
  extra[kMaximumAt] = maximum;
  extra[kSumAt] = sum_of(total);
}

template <int Queries, int Vectors>
__attribute__((noinline)) void mix_values(const Span& span, int tokens, int width, int column,
                                          const float (*weights)[kSpanTokens], Fetcher& fetcher,
                                          float* const* out) {
  F sums[Queries][Vectors] = {};
  Fetcher ahead = fetcher;
  const uint16_t* values = nullptr;
  // Slots past the last token may hold anything, even NaN, so they are not read.
  int token = 0;
  do {
    values = token % kPageTokens ? values + width : span.values[token / kPageTokens] + column;
    ahead.advance(Vectors);
    accumulate(sums, weights[0] + token, kSpanTokens, [&](int v) { return values + v * kLanes; });
  } while (++token < tokens);
  fetcher = ahead;
  QSPEC_UNROLL
  for (int q = 0; q < Queries; q++)
    for (int v = 0; v < Vectors; v++) store(out[q] + column + v * kLanes, sums[q][v]);
}

template <int Queries = kTileQueries>
void attend_tile(const AttendJob& job, const Span& span, int index, int first, int count) {
  if constexpr (Queries > 1)
    if (count < Queries) return attend_tile<Queries - 1>(job, span, index, first, count);
  const int last = position_of(job, first + Queries - 1), width = job.heads.padded_dim;
  int pages = span.count;
  while (pages && span.first_token[pages - 1] > last) pages--;
  alignas(64) float queries[Queries * kQueryStride], scores[Queries][kSpanTokens];
  float* out[Queries];
  for (int q = 0; q < Queries; q++) {
    __builtin_memcpy(queries + q * kQueryStride,
                     job.queries + offset_of(job, first + q, job.query_stride), 4 * job.heads.dim);
    out[q] = partial_of(job, index, first + q);
  }
  // The first tile of queries fetches for the others.
  const int page_size = int(job.cache.page_size);
  Fetcher next_keys{span.next_keys, first ? 0 : span.next_count, page_size};
  score_keys<Queries>(span, pages, job.heads.dim, queries,
                      {span.values, first ? 0 : span.count, page_size}, scores);
  for (int q = 0; q < Queries; q++) weigh(job, span, pages, first + q, scores[q], out[q] + width);
  if (!pages) return;
  const int tokens =
      (pages - 1) * kPageTokens + lesser(kPageTokens, last + 1 - span.first_token[pages - 1]);
  int column = 0;
  constexpr int kVectors = vectors_for(Queries);
  for (; column + kVectors * kLanes <= width; column += kVectors * kLanes)
    mix_values<Queries, kVectors>(span, tokens, width, column, scores, next_keys, out);
  for (; column < width; column += kLanes)
    mix_values<Queries, 1>(span, tokens, width, column, scores, next_keys, out);
}

void attend(const AttendJob& job, int index) {
  const int last_page = position_of(job, job.query_count - 1) / kPageTokens;
  const int entries = job.block_count + last_page + 1 - job.tail;
  const int oldest_page = oldest_seen(job, position_of(job, 0)) / kPageTokens;
  int first = (job.first_span + index) * kSpanPages;
  Span span;
  span.count = lesser(kSpanPages, entries - first);
  for (span.skipped = 0; span.count && listed_page(job, first) < oldest_page; first++)
    span.skipped++, span.count--;
  for (int i = 0; i < span.count; i++) {
    const int page = listed_page(job, first + i);
    span.first_token[i] = page * kPageTokens;
    span.keys[i] = key_page(job.cache, job.pages[page]);
    span.values[i] = value_page(job.cache, job.pages[page]);
  }
  // After its last span, a thread most likely moves on to the next head's first.
  const bool last = first + span.count == entries;
  const int next = last ? job.first_span * kSpanPages : first + span.count;
  span.next_count = last && job.last_head ? 0 : lesser(kSpanPages, entries - next);
  for (int i = 0; i < span.next_count; i++) {
    const int entry = next + i;
    const int page = last && entry < job.block_count ? job.blocks[job.block_count + entry]
                                                     : listed_page(job, entry);
    span.next_keys[i] = key_page(job.cache, job.pages[greater(page, oldest_page)]) +
                        last * 2 * kSlabPages * job.cache.page_size;
  }
  const int tiles = (job.query_count + kTileQueries - 1) / kTileQueries;
  for (int tile = 0; tile < tiles; tile++) {
    const int query = tile * job.query_count / tiles;
    attend_tile(job, span, index, query, (tile + 1) * job.query_count / tiles - query);
  }
}

void merge(const AttendJob& job) {
  const int width = job.heads.padded_dim;
  for (int query = 0; query < job.query_count; query++) {
    float maximum = -kInfinity, total = 0;
    for (int span = 0; span < job.span_count; span++)
      maximum = greater(maximum, partial_of(job, span, query)[width + kMaximumAt]);
    for (int span = 0; span < job.span_count; span++) {
      float* extra = partial_of(job, span, query) + width;
      extra[kMaximumAt] = exp2_of(splat((extra[kMaximumAt] - maximum) * job.factor))[0];
      total += extra[kMaximumAt] * extra[kSumAt];
    }
    float* out = job.target + offset_of(job, query, job.target_stride);
    for (int column = 0; column < job.heads.dim; column += kLanes) {
      F sum{};
      for (int span = 0; span < job.span_count; span++) {
        const float* partial = partial_of(job, span, query);
        if (partial[width + kSumAt] != 0)
          sum = fused(load<F>(partial + column), splat(partial[width + kMaximumAt]), sum);
      }
      store_some(out + column, sum / total, job.heads.dim - column);
    }
    if (!job.scores || query < job.first_scored_query) continue;
    const int pages = position_of(job, query) / kPageTokens + 1;
    for (int span = 0; span < job.span_count; span++) {
      const float* extra = partial_of(job, span, query) + width;
      const int first = (job.first_span + span) * kSpanPages;
      const float share = extra[kMaximumAt] / total;
      for (int page = first; page < lesser(pages, first + kSpanPages); page++)
        job.scores[page] += extra[page - first] * share;
    }
  }
}
