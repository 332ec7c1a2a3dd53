// Attention over spans of pages, and the merge of spans. Both products multiply 16-bit integers, and
// are exact. Spans start at fixed positions and sums of floats run in token order, so prefill,
// verify and decode give a row the same bits.
#include "spans.h"
#include "softmax.h"
#include "attention_products.h"
#include "attention_crossed.h"

template <bool Bytes, int Count = kTileQueries>
void attend_tile(const AttendJob& job, const Queries& queries, const Span& span, int index,
                 QueryTile& tile) {
  static_assert(Count <= QueryTile::kMostQueries);
  if constexpr (Count > 1)
    if (tile.count < Count) return attend_tile<Bytes, Count - 1>(job, queries, span, index, tile);
  const int first = tile.first, last = newest_seen(job, first + Count - 1), width = job.heads.padded_dim;
  int pages = span.count;
  while (pages && span.first_token[pages - 1] > last) pages--;
  tile.pages = pages;
  // The first tile of queries fetches for the others.
  const int page_bytes = int(job.cache.page_bytes), lead = one_far_stream() ? kNearPages : kSpanPages;
  const int skipped = lesser(lead, span.count);
  const int rest = span.count - skipped + lesser(lead, span.next_count);
  Fetcher ahead{span.values() + skipped, first ? 0 : rest, page_bytes};
  score_keys<Bytes, Count>(span, pages, width, queries.codes[first],
                           {span.pages + skipped, first ? 0 : span.count, page_bytes}, tile.scores);
  (pages == kSpanPages ? weigh_tile<true> : weigh_tile<false>)(job, queries, span, index, tile);
  if (!pages) return;
  const int tokens =
      (pages - 1) * kPageTokens + lesser(kPageTokens, last + 1 - span.first_token[pages - 1]);
  int column = 0;
  constexpr int kVectors = vectors_for(Count);
  for (; column + kVectors * kLanes <= width; column += kVectors * kLanes)
    mix_values<Bytes, Count, kVectors>(span, tokens, width, column, ahead, tile);
  for (; column < width; column += kLanes)
    mix_values<Bytes, Count, 1>(span, tokens, width, column, ahead, tile);
}

void attend(const AttendJob& job, int first_span, int end_span) {
  Queries queries;
  round_queries(job, queries);
  CrossedAttention crossed(job, queries);
  Span span{};
  QueryTile tile;
  const auto kernel = job.cache.bytes ? attend_tile<true> : attend_tile<false>;
  for (int index = first_span; index < end_span; index++) {
    find_span(job, index, span);
    const int done = crossed.attend(span, index, tile), left = job.query_count - done;
    const int tiles = (left + kTileQueries - 1) / kTileQueries;
    for (int i = 0; i < tiles; i++) {
      tile.first = done + i * left / tiles;
      tile.count = done + (i + 1) * left / tiles - tile.first;
      kernel(job, queries, span, index, tile);
    }
  }
}

constexpr int kMergedVectors = 4;

// Replaces the maxima of a vector of spans by the factors that bring their sums to one `maximum`.
// Returns `total` with their weights added.
QSPEC_INLINE float scale_spans(const AttendJob& job, int query, int first, float maximum, float total) {
  const auto extra = [&](int i) { return partial_of(job, first + i, query) + job.heads.padded_dim; };
  const int count = lesser(kLanes, job.span_count - first);
  F maxima = splat(maximum);
  for (int i = 0; i < count; i++) maxima = lane_numbers(Lanes{}) == i ? splat(extra(i)[kMaximumAt]) : maxima;
  const F factors = exp2_of(maxima - maximum);
  for (int i = 0; i < count; i++) {
    extra(i)[kMaximumAt] = factors[i];
    total += factors[i] * extra(i)[kSumAt];
  }
  return total;
}

template <int Vectors>
QSPEC_INLINE void merge_columns(const AttendJob& job, int query, int column, float total) {
  F sums[Vectors] = {};
  for (int span = 0; span < job.span_count; span++) {
    const float *partial = partial_of(job, span, query), *extra = partial + job.heads.padded_dim;
    if (extra[kSumAt] == 0) continue;
    QSPEC_UNROLL
    for (int v = 0; v < Vectors; v++)
      sums[v] = fused(load<F>(partial + column + v * kLanes), splat(extra[kMaximumAt]), sums[v]);
  }
  float* out = head_of(job, query, job.target);
  QSPEC_UNROLL
  for (int v = 0; v < Vectors; v++, column += kLanes)
    store_some(out + column, sums[v] / total, job.heads.dim - column);
}

void merge(const AttendJob& job) {
  const int width = job.heads.padded_dim, group = job.heads.count / job.heads.kv_count;
  for (int query = 0; query < job.query_count; query++) {
    const float sink = job.sinks ? job.sinks[(job.first_query + query) % group] * kLog2e : -kInfinity;
    float maximum = sink;
    for (int span = 0; span < job.span_count; span++)
      maximum = greater(maximum, partial_of(job, span, query)[width + kMaximumAt]);
    float total = job.sinks ? exp2_of(splat(sink - maximum))[0] : 0;
    for (int first = 0; first < job.span_count; first += kLanes)
      total = scale_spans(job, query, first, maximum, total);
    int column = 0;
    for (; column + kMergedVectors * kLanes <= job.heads.dim; column += kMergedVectors * kLanes)
      merge_columns<kMergedVectors>(job, query, column, total);
    for (; column < job.heads.dim; column += kLanes) merge_columns<1>(job, query, column, total);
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
