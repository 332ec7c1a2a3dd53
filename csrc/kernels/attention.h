// Attention over spans of pages, and the merge of spans. Both products multiply 16-bit integers, and
// are exact. Spans start at fixed positions and sums of floats run in token order, so prefill,
// verify and decode give a row the same bits.

constexpr int kSpanTokens = kSpanPages * kPageTokens;
constexpr int kPageVectors = kPageTokens / kLanes;
// How many vectors of sums each of so many queries can keep in registers.
constexpr int vectors_for(int queries) { return 5 * queries < kRegisters ? 4 : 2; }
// The odd line keeps the queries of a tile out of each other's cache sets.
constexpr int kQueryStride = kMaxHeadDim + 32;
constexpr int kMaximumAt = kSpanPages, kSumAt = kSpanPages + 1;
// The most that one weight may be, and all those of a span: times kLargestValue, that fits 32 bits.
constexpr float kLargestWeight = 32767, kSpanWeight = 262000;

struct Queries {
  alignas(64) int16_t codes[kJobQueries][kQueryStride];
  float factors[kJobQueries];  // Turn a score into an exponent of two.
};

struct Span {
  alignas(64) float key_scales[kSpanTokens], value_scales[kSpanTokens];
  int skipped, count, next_count;  // Skipped pages lie behind the window, and may have been freed.
  int first_token[kSpanPages];
  const uint16_t* visible;
  // In the order in which they are read: keys, values, and the keys of the next span.
  const char* pages[3 * kSpanPages];
  const char* const* values() const { return pages + count; }
};

QSPEC_INLINE int listed_page(const AttendJob& job, int entry) {
  return entry < job.block_count ? job.blocks[entry] : job.tail + entry - job.block_count;
}
QSPEC_INLINE int position_of(const AttendJob& job, int query) {
  return job.start + (job.first_query + query) / (job.heads.count / job.heads.kv_count);
}
QSPEC_INLINE float* head_of(const AttendJob& job, int query, Rows rows) {
  const int group = job.heads.count / job.heads.kv_count, index = job.first_query + query;
  return rows[index / group] + index % group * job.heads.dim;
}
QSPEC_INLINE float* partial_of(const AttendJob& job, int span, int query) {
  return job.partials +
         (size_t(span) * job.query_count + query) * (job.heads.padded_dim + kPartialExtra);
}
QSPEC_INLINE int newest_seen(const AttendJob& job, int query) {
  return greater(position_of(job, query), job.seen_by_all);
}
QSPEC_INLINE int oldest_seen(const AttendJob& job, int position) {
  return greater(job.window ? position - job.window + 1 : 0, lesser(job.first_position, position));
}

void round_queries(const AttendJob& job, Queries& queries) {
  const Heads& heads = job.heads;
  for (int query = 0; query < job.query_count; query++) {
    alignas(64) float x[kMaxHeadDim];
    copy_head(heads, head_of(job, query, job.queries), x);
    float factor = job.factor;
    if (job.cache.bytes) {
      for (int d = 0; d < heads.dim; d++) x[d] *= job.cache.sizes[d];
      factor /= float(spread(heads, x));
    }
    const float scale = greater(kLeastScale, length_of(x, heads.padded_dim) / kLongest);
    for (int d = 0; d < heads.padded_dim; d += kLanes)
      store(queries.codes[query] + d, to_words(load<F>(x + d) * (1 / scale)));
    queries.factors[query] = factor * scale;
  }
}

// Bytes of the cache that make one vector of word pairs.
constexpr int vector_bytes(bool bytes) { return sizeof(I) / (bytes ? 2 : 1); }

// Adds each query's pair of factors times each cached vector. Whichever are fewer are held, and
// the others pass through one register, which is all that AVX2's sixteen leave.
template <bool Bytes, int Count, int Vectors, class Locate>
QSPEC_INLINE void accumulate(WordPairs (&sums)[Count][Vectors], const int16_t* factors, int stride,
                             Locate vector) {
  constexpr bool kByVector = Count < Vectors;
  I factor[Count], cached[Vectors];
  QSPEC_UNROLL
  for (int outer = 0; outer < (kByVector ? Vectors : Count); outer++) {
    QSPEC_UNROLL
    for (int inner = 0; inner < (kByVector ? Count : Vectors); inner++) {
      const int q = kByVector ? inner : outer, v = kByVector ? outer : inner;
      if (q == 0) cached[v] = Bytes ? bytes_to_words(vector(v)) : load<I>(vector(v));
      if (v == 0) factor[q] = splat(load<int32_t>(factors + q * stride));
      sums[q][v].add(cached[v], factor[q]);
    }
  }
}

template <bool Bytes, int Count>
__attribute__((noinline)) void score_keys(const Span& span, int pages, int dim,
                                          const int16_t* queries, Fetcher ahead,
                                          float (*scores)[kSpanTokens]) {
  constexpr int kVectors = vectors_for(Count), kSetPages = kVectors / kPageVectors;
  constexpr int kVectorBytes = vector_bytes(Bytes);
  for (int page = 0; page < pages; page += kSetPages) {
    const char* keys[kSetPages];
    for (int i = 0; i < kSetPages; i++) keys[i] = span.pages[lesser(page + i, pages - 1)];
    WordPairs sums[Count][kVectors];
    int pair = 0;
    do {
      ahead.advance(kVectors * kVectorBytes);
      accumulate<Bytes>(sums, queries + 2 * pair, kQueryStride, [&](int v) {
        return keys[v / kPageVectors] + (pair * kPageVectors + v % kPageVectors) * kVectorBytes;
      });
    } while (2 * ++pair < dim);
    QSPEC_UNROLL
    for (int q = 0; q < Count; q++) {
      QSPEC_UNROLL
      for (int v = 0; v < kVectors; v++) {
        const int at = page * kPageTokens + v * kLanes;
        store(scores[q] + at, to_float(sums[q][v].finish()) * load<F>(span.key_scales + at));
      }
    }
  }
}

// Hides what a query may not see, and returns the best of its other scores.
QSPEC_INLINE float mask_scores(const AttendJob& job, const Span& span, int pages, int query,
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
  F top = splat(-kInfinity);
  for (int i = 0; i < pages * kPageTokens; i += kLanes) top = greater(top, load<F>(scores + i));
  return greater(max_of(top), -3e38f);
}

// Turns one query's scores into unnormalised weights times the values' scales. Returns the step
// to which they can be rounded.
QSPEC_INLINE float weigh(const Span& span, int pages, float maximum, float factor, bool scored,
                         float* scores, float* extra) {
  for (int page = 0; scored && page < kSpanPages; page++) extra[page] = 0;
  static_assert(kPageTokens == kSumLanes);
  PartialSums total, scaled_total;
  F largest{};
  for (int page = 0; page < pages; page++) {
    PartialSums mass;
    for_terms(kPageTokens, [&](int lane, int v) {
      const int i = page * kPageTokens + lane;
      const F exponent = (load<F>(scores + i) - maximum) * factor, weight = rough_exp2_of(exponent);
      // Hidden slots may hold any scale, even NaN.
      const F scaled = exponent < kLeastExponent ? F{} : weight * load<F>(span.value_scales + i);
      store(scores + i, scaled);
      total.at[v] += mass.at[v] = weight;
      scaled_total.at[v] += scaled;
      largest = greater(largest, scaled);
    });
    if (scored) extra[span.skipped + page] = mass.total();
  }
  extra[kMaximumAt] = maximum * factor;
  extra[kSumAt] = total.total();
  const float step = greater(max_of(largest) * (1 / kLargestWeight), scaled_total.total() * (1 / kSpanWeight));
  return greater(1e-35f, step);
}

template <bool Bytes, int Count, int Vectors>
__attribute__((noinline)) void mix_values(const Span& span, int tokens, int width, int column,
                                          const int16_t (*weights)[kSpanTokens], const float* steps,
                                          Fetcher& fetcher, float* const* out) {
  constexpr int kVectorBytes = vector_bytes(Bytes), kColumnBytes = kVectorBytes / kLanes;
  WordPairs sums[Count][Vectors];
  Fetcher ahead = fetcher;
  const char* values = nullptr;
  int token = 0;
  do {
    values = token % kPageTokens ? values + width * kColumnBytes
                                 : span.values()[token / kPageTokens] + column * kColumnBytes;
    ahead.advance(Vectors * kVectorBytes);
    accumulate<Bytes>(sums, weights[0] + token, kSpanTokens,
                      [&](int v) { return values + v * kVectorBytes; });
  } while ((token += 2) < tokens);
  fetcher = ahead;
  QSPEC_UNROLL
  for (int q = 0; q < Count; q++) {
    QSPEC_UNROLL
    for (int v = 0; v < Vectors; v++)
      store(out[q] + column + v * kLanes, to_float(sums[q][v].finish()) * steps[q]);
  }
}

template <bool Bytes, int Count = kTileQueries>
void attend_tile(const AttendJob& job, const Queries& queries, const Span& span, int index,
                 int first, int count) {
  if constexpr (Count > 1)
    if (count < Count) return attend_tile<Bytes, Count - 1>(job, queries, span, index, first, count);
  const int last = newest_seen(job, first + Count - 1), width = job.heads.padded_dim;
  int pages = span.count;
  while (pages && span.first_token[pages - 1] > last) pages--;
  alignas(64) float scores[Count][kSpanTokens];
  alignas(64) int16_t weights[Count][kSpanTokens];
  float *out[Count], maxima[Count], steps[Count];
  // The first tile of queries fetches for the others.
  const int page_bytes = int(job.cache.page_bytes), lead = one_far_stream() ? kNearPages : kSpanPages;
  const int skipped = lesser(lead, span.count);
  const int rest = span.count - skipped + lesser(lead, span.next_count);
  Fetcher ahead{span.values() + skipped, first ? 0 : rest, page_bytes};
  score_keys<Bytes, Count>(span, pages, width, queries.codes[first],
                           {span.pages + skipped, first ? 0 : span.count, page_bytes}, scores);
  // Each stage ends by reducing a vector, which takes long. The next query's work hides that.
  for (int q = 0; q < Count; q++) maxima[q] = mask_scores(job, span, pages, first + q, scores[q]);
  for (int q = 0; q < Count; q++) {
    out[q] = partial_of(job, index, first + q);
    const bool scored = job.scores && first + q >= job.first_scored_query;
    steps[q] = weigh(span, pages, maxima[q], queries.factors[first + q], scored, scores[q], out[q] + width);
  }
  if (!pages) return;
  for (int q = 0; q < Count; q++) {
    const float inverse = 1 / steps[q];
    for (int i = 0; i < pages * kPageTokens; i += kLanes)
      store(weights[q] + i, to_words(load<F>(scores[q] + i) * inverse));
  }
  const int tokens =
      (pages - 1) * kPageTokens + lesser(kPageTokens, last + 1 - span.first_token[pages - 1]);
  int column = 0;
  constexpr int kVectors = vectors_for(Count);
  for (; column + kVectors * kLanes <= width; column += kVectors * kLanes)
    mix_values<Bytes, Count, kVectors>(span, tokens, width, column, weights, steps, ahead, out);
  for (; column < width; column += kLanes)
    mix_values<Bytes, Count, 1>(span, tokens, width, column, weights, steps, ahead, out);
}

void find_span(const AttendJob& job, int index, Span& span) {
  const int last_page = newest_seen(job, job.query_count - 1) / kPageTokens;
  const int entries = job.block_count + last_page + 1 - job.tail;
  const int oldest_page = oldest_seen(job, position_of(job, 0)) / kPageTokens;
  int first = (job.first_span + index) * kSpanPages;
  span.count = lesser(kSpanPages, entries - first);
  for (span.skipped = 0; span.count && listed_page(job, first) < oldest_page; first++)
    span.skipped++, span.count--;
  span.visible = job.visible ? job.visible + first : nullptr;
  for (int i = 0; i < span.count; i++) {
    const int page = listed_page(job, first + i);
    span.first_token[i] = page * kPageTokens;
    span.pages[i] = key_page(job.cache, job.pages[page]);
    span.pages[span.count + i] = value_page(job.cache, job.pages[page]);
    const char* scales = page_scales(job.cache, job.pages[page]);
    for (float* widened : {span.key_scales, span.value_scales})
      for (int lane = 0; lane < kPageTokens; lane += kLanes, scales += sizeof(H))
        store(widened + i * kPageTokens + lane, widen_bfloat(load<H>(scales)));
  }
  // After its last span, a thread most likely moves on to the next head's first.
  const bool last = first + span.count == entries;
  const int next = last ? job.first_span * kSpanPages : first + span.count;
  span.next_count = last && job.last_head ? 0 : lesser(kSpanPages, entries - next);
  for (int i = 0; i < span.next_count; i++) {
    const int entry = next + i;
    const int page = last && entry < job.block_count ? job.blocks[job.block_count + entry]
                                                     : listed_page(job, entry);
    const int stored = job.pages[greater(page, oldest_page)], slots = last * kSlabPages;
    span.pages[2 * span.count + i] = key_page(job.cache, stored) + 2 * slots * job.cache.page_bytes;
    fetch_lines(page_scales(job.cache, stored) + slots * kPageScaleBytes, kPageScaleBytes, false);
  }
}

void attend(const AttendJob& job, int first_span, int end_span) {
  Queries queries;
  round_queries(job, queries);
  Span span{};
  const auto kernel = job.cache.bytes ? attend_tile<true> : attend_tile<false>;
  const int tiles = (job.query_count + kTileQueries - 1) / kTileQueries;
  for (int index = first_span; index < end_span; index++) {
    find_span(job, index, span);
    for (int tile = 0; tile < tiles; tile++) {
      const int query = tile * job.query_count / tiles;
      kernel(job, queries, span, index, query, (tile + 1) * job.query_count / tiles - query);
    }
  }
}

void merge(const AttendJob& job) {
  const int width = job.heads.padded_dim;
  for (int query = 0; query < job.query_count; query++) {
    const int group = job.heads.count / job.heads.kv_count;
    const float sink = job.sinks ? job.sinks[(job.first_query + query) % group] * kLog2e : -kInfinity;
    float maximum = sink;
    for (int span = 0; span < job.span_count; span++)
      maximum = greater(maximum, partial_of(job, span, query)[width + kMaximumAt]);
    float total = job.sinks ? exp2_of(splat(sink - maximum))[0] : 0;
    for (int span = 0; span < job.span_count; span++) {
      float* extra = partial_of(job, span, query) + width;
      extra[kMaximumAt] = exp2_of(splat(extra[kMaximumAt] - maximum))[0];
      total += extra[kMaximumAt] * extra[kSumAt];
    }
    float* out = head_of(job, query, job.target);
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
