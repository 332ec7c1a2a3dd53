// An attention job's queries, and the spans of pages that they read.

constexpr int kSpanTokens = kSpanPages * kPageTokens;
constexpr int kPageVectors = kPageTokens / kLanes;
// The odd line keeps the queries of a tile out of each other's cache sets.
constexpr int kQueryStride = kMaxHeadDim + 32;
constexpr int kMaximumAt = kSpanPages, kSumAt = kSpanPages + 1;

struct Queries {
  alignas(64) int16_t codes[kJobQueries][kQueryStride];
  float factors[kJobQueries];  // Turn a score into an exponent of two.
};

struct Span {
  alignas(64) float key_scales[kSpanTokens], value_scales[kSpanTokens];
  int skipped, count, next_count;  // Skipped pages lie behind the window, and may have been freed.
  int first_token[kSpanPages];
  const uint16_t* visible;
  // In the order in which they are read: keys and values, and then those of the next span.
  const char* pages[4 * kSpanPages];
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
         (size_t(query) * job.span_count + span) * (job.heads.padded_dim + kPartialExtra);
}
QSPEC_INLINE int newest_seen(const AttendJob& job, int query) {
  return greater(position_of(job, query), job.seen_by_all);
}
QSPEC_INLINE int oldest_seen(const AttendJob& job, int position) {
  return greater(job.window ? position - job.window + 1 : 0, lesser(job.first_position, position));
}

void round_queries(const AttendJob& job, Queries& queries) {
  const Heads& heads = job.heads;
  // One head's queries and outputs lie too far apart for the processor to foresee.
  for (int query = 0; query < job.query_count; query++)
    for (int d = 0; d < heads.dim; d += 64 / sizeof(float)) {
      __builtin_prefetch(head_of(job, query, job.queries) + d);
      __builtin_prefetch(head_of(job, query, job.target) + d, 1);
    }
  for (int query = 0; query < job.query_count; query++) {
    alignas(64) float x[kMaxHeadDim];
    copy_head(heads, head_of(job, query, job.queries), x);
    float factor = job.factor;
    if (job.cache.bytes) {
      for (int d = 0; d < heads.dim; d++) x[d] *= job.cache.sizes[d];
      factor /= float(spread(heads, x));
    }
    const float scale = greater(kLeastScale, fitting_words(x, heads.padded_dim));
    for (int d = 0; d < heads.padded_dim; d += kLanes)
      store(queries.codes[query] + d, to_words(load<F>(x + d) * (1 / scale)));
    queries.factors[query] = factor * scale;
  }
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
    const size_t to_head = 2 * slots * job.cache.page_bytes;
    span.pages[2 * span.count + i] = key_page(job.cache, stored) + to_head;
    span.pages[2 * span.count + span.next_count + i] = value_page(job.cache, stored) + to_head;
    fetch_lines(page_scales(job.cache, stored) + slots * kPageScaleBytes, kPageScaleBytes, false);
  }
}
