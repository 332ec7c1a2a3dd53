#include "cache.h"

#include "require.h"

namespace qspec {
namespace {

// The trailing rows whose attention makes up the page scores.
constexpr int kScoredRows = 8;

size_t page_bytes(const CacheShape& shape) {
  return size_t(kPageTokens) * padded_dim(shape.dim) * shape.bits / 8;
}
size_t head_bytes(const CacheShape& shape) { return 2 * kSlabPages * page_bytes(shape); }
constexpr size_t kHeadScaleBytes = kSlabPages * kPageScaleBytes;

size_t partial_size(const AttendJob& job) {
  return size_t(job.span_count) * job.query_count * (job.heads.padded_dim + kPartialExtra);
}

// A prefill's rows have left the cache by now, and a KV head's parts of them lie too far apart for
// the processor to foresee.
// It must be inlined, or GCC drops the call as one that has no effect.
__attribute__((always_inline)) inline void fetch_heads(const StoreJob& job, const float* row,
                                                       int kv_head) {
  constexpr int kLineFloats = 16;
  const Heads& heads = job.heads;
  const int group = heads.count / heads.kv_count;
  for (int i = 0; i < group * heads.dim; i += kLineFloats)
    __builtin_prefetch(row + kv_head * group * heads.dim + i);
  for (int i = 0; !job.queries_only && i < heads.dim; i += kLineFloats)
    for (const int first : {heads.count, heads.count + heads.kv_count})
      __builtin_prefetch(row + (first + kv_head) * heads.dim + i);
}

// A key is spread over every line of its page, and its stores would wait for them one by one.
__attribute__((always_inline)) inline void fetch_slots(const HeadCache& cache, int page, int first, int count) {
  constexpr size_t kLine = 64;
  const size_t pair_bytes = 2 * cache.page_bytes / kPageTokens;
  for (size_t at = 0; at < cache.page_bytes; at += kLine) __builtin_prefetch(key_page(cache, page) + at, 1);
  for (size_t at = first / 2 * pair_bytes; at < (first + count + 1) / 2 * pair_bytes; at += kLine)
    __builtin_prefetch(value_page(cache, page) + at, 1);
  __builtin_prefetch(page_scales(cache, page), 1);
}

}  // namespace

Cache::Cache(const Kernels& kernels, Pool& pool, const std::vector<CacheShape>& shapes, int pages,
             int window_pages)
    : kernels_(kernels), pool_(pool), shapes_(shapes), kinds_{{pages}, {window_pages}} {
  for (const CacheShape& shape : shapes) {
    Kind& kind = kinds_[shape.window > 0];
    offsets_.emplace_back(kind.slab_stride, kind.scale_stride);
    kind.slab_stride += head_bytes(shape) * shape.kv_heads;
    kind.scale_stride += kHeadScaleBytes * shape.kv_heads;
    most_heads_ = std::max(most_heads_, shape.kv_heads);
    widest_window_ = std::max(widest_window_, shape.window);
  }
  for (const Kind& kind : kinds_) {
    code_bytes_ += kind.slabs() * kind.slab_stride;
    scale_bytes_ += kind.slabs() * kind.scale_stride;
  }
  region_ = std::make_unique<Region>(code_bytes_ + scale_bytes_);
}

HeadCache Cache::head(int cache, int kv_head) const {
  const CacheShape& shape = shapes_[cache];
  const bool windowed = shape.window > 0, bytes = shape.bits == 8;
  const size_t slabs_before = windowed ? kinds_[0].slabs() : 0;
  char* codes = region_->data() + slabs_before * kinds_[0].slab_stride + offsets_[cache].first;
  char* scales = region_->data() + code_bytes_ + slabs_before * kinds_[0].scale_stride +
                 offsets_[cache].second;
  const size_t channel = bytes ? size_t(kv_head) * shape.dim : 0;
  return {codes + kv_head * head_bytes(shape),
          scales + kv_head * kHeadScaleBytes,
          kinds_[windowed].slab_stride,
          kinds_[windowed].scale_stride,
          page_bytes(shape),
          bytes,
          shape.shift.data() + channel,
          shape.sizes.data() + channel};
}

void Cache::list_page(bool windowed, int page, std::vector<std::span<char>>& ranges) const {
  require(page >= 0 && page < kinds_[windowed].pages, "a page is outside the cache");
  for (int cache = 0; cache < int(shapes_.size()); cache++) {
    if ((shapes_[cache].window > 0) != windowed) continue;
    for (int kv_head = 0; kv_head < shapes_[cache].kv_heads; kv_head++) {
      const HeadCache at = head(cache, kv_head);
      ranges.emplace_back(key_page(at, page), at.page_bytes);
      ranges.emplace_back(value_page(at, page), at.page_bytes);
      ranges.emplace_back(page_scales(at, page), kPageScaleBytes);
    }
  }
}

const std::vector<int32_t>& Cache::pages_of(const Segment& segment, bool windowed) const {
  return windowed && !segment.window_pages.empty() ? segment.window_pages : segment.pages;
}

std::span<const int32_t> Cache::listed(const Segment& segment, int cache, int kv_head) const {
  const size_t count = segment.blocks.size() / (shapes_.size() * most_heads_);
  return segment.blocks.subspan((size_t(cache) * most_heads_ + kv_head) * count, count);
}

void Cache::check(const Segment& segment) const {
  for (const bool windowed : {false, true}) {
    if (windowed && !widest_window_) continue;
    const std::vector<int32_t>& pages = pages_of(segment, windowed);
    require(segment.page_count() <= int(pages.size()), "a segment has too few pages");
    const int oldest = windowed ? std::max(segment.start - widest_window_ + 1, 0) : 0;
    for (size_t i = oldest / kPageTokens; i < pages.size(); i++)
      require(pages[i] >= 0 && pages[i] < kinds_[windowed].pages, "a page is outside the cache");
  }
  const size_t lists = std::max(shapes_.size(), size_t(1)) * most_heads_;
  require(segment.tail >= 0 && segment.tail <= segment.start / kPageTokens,
          "a sparse view must include the segment's own pages");
  require(segment.blocks.size() % lists == 0, "blocks must be [caches, KV heads, count]");
  const size_t count = segment.blocks.size() / lists;
  for (size_t i = 0; i < segment.blocks.size(); i++)
    require(segment.blocks[i] > (i % count ? segment.blocks[i - 1] : -1) &&
                segment.blocks[i] < segment.tail,
            "blocks must ascend and end before the tail");
  require(segment.scores.empty() ||
              (segment.tail == 0 && segment.scores.size() == lists * segment.page_count()),
          "scores must be [caches, KV heads, pages], and need full attention");
}

void Cache::store(const std::vector<Part>& parts, int cache, const StoreJob& job, Rows qkv,
                  const float* rotations) {
  // One item a page and head: two threads in one key page would fight over every line of it.
  stretches_.clear();
  for (const Part& part : parts)
    for (int i = 0; i < part.rows;) {
      const int count = std::min(part.rows - i, kPageTokens - (part.start() + i) % kPageTokens);
      stretches_.push_back({part.segment, part.first_row + i, part.start() + i, count});
      i += count;
    }
  const int kv_heads = job.heads.kv_count;
  pool_.for_each(int(stretches_.size()) * kv_heads, [&](int item, int) {
    const Stretch& at = stretches_[item / kv_heads];
    const int kv_head = item % kv_heads;
    const int page = pages_of(*at.segment, shapes_[cache].window)[at.first / kPageTokens];
    // The thread's next item is most likely the next head of the same rows.
    for (int ahead = kv_head ? kv_head + 1 : 0; ahead < std::min(kv_head + 2, kv_heads); ahead++) {
      for (int i = 0; i < at.count; i++) fetch_heads(job, qkv[at.row + i], ahead);
      if (!job.queries_only) fetch_slots(head(cache, ahead), page, at.first % kPageTokens, at.count);
    }
    for (int i = 0; i < at.count; i++)
      kernels_.store_kv(job, qkv[at.row + i], kv_head,
                        rotations + size_t(at.row + i) * job.rotary_dim, head(cache, kv_head), page,
                        at.first % kPageTokens + i);
  });
}

void Cache::attend(const std::vector<Part>& parts, int cache, const AttendJob& common, bool causal,
                   Rows qkv, Rows target) {
  const Heads& heads = common.heads;
  const int group = heads.count / heads.kv_count, window = shapes_[cache].window;
  jobs_.clear();
  for (const Part& part : parts) {
    const Segment& segment = *part.segment;
    const int queries = part.rows * group;
    for (int kv_head = 0; kv_head < heads.kv_count; kv_head++) {
      const size_t list = size_t(cache) * most_heads_ + kv_head;
      AttendJob job = common;
      job.cache = head(cache, kv_head);
      job.queries = qkv.from(part.first_row, kv_head * group * heads.dim);
      job.target = target.from(part.first_row, kv_head * group * heads.dim);
      job.sinks = common.sinks ? common.sinks + kv_head * group : nullptr;
      job.start = part.start();
      job.seen_by_all = causal ? 0 : segment.end() - 1;
      job.window = window;
      job.pages = pages_of(segment, window).data();
      job.block_count = int(listed(segment, cache, kv_head).size());
      job.blocks = listed(segment, cache, kv_head).data();
      job.tail = segment.tail;
      job.last_head = kv_head + 1 == heads.kv_count;
      // From the end, so that the scored rows fall in one job.
      for (int end = queries; end > 0; end -= kJobQueries) {
        job.first_query = std::max(0, end - kJobQueries);
        job.query_count = end - job.first_query;
        const int oldest = window ? job.start + job.first_query / group - window + 1 : 0;
        const int last_page = std::max(job.start + (end - 1) / group, job.seen_by_all) / kPageTokens;
        job.first_span = job.tail ? 0 : std::max(0, oldest) / (kSpanPages * kPageTokens);
        job.span_count = (job.block_count + last_page - job.tail) / kSpanPages + 1 - job.first_span;
        const bool scored = end == queries && !segment.scores.empty();
        job.scores = scored ? segment.scores.data() + list * segment.page_count() : nullptr;
        job.first_scored_query = job.query_count - kScoredRows * group;
        jobs_.push_back(job);
      }
    }
  }
  run_jobs();
}

void Cache::run_jobs() {
  size_t largest = 0, total = 0;
  int spans = 0;
  for (const AttendJob& job : jobs_) {
    largest = std::max(largest, partial_size(job));
    total += partial_size(job);
    spans += job.span_count;
  }
  const int count = int(jobs_.size());
  if (count >= 8 * pool_.size() || spans == count) {
    float* partials = partials_.reserve(largest * pool_.size());
    pool_.for_each(count, [&](int item, int thread) {
      AttendJob job = jobs_[item];
      job.partials = partials + largest * thread;
      kernels_.attend(job, 0, job.span_count);
      kernels_.merge(job);
    });
    return;
  }
  // Too few jobs to share out evenly: share out their spans. The arithmetic is the same.
  float* partials = partials_.reserve(total);
  spans_.clear();
  for (int index = 0; index < count; index++) {
    jobs_[index].partials = partials;
    partials += partial_size(jobs_[index]);
    for (int span = 0; span < jobs_[index].span_count; span++) spans_.emplace_back(index, span);
  }
  pool_.for_each(int(spans_.size()), [&](int item, int) {
    const auto [index, span] = spans_[item];
    kernels_.attend(jobs_[index], span, span + 1);
  });
  pool_.for_each(count, [&](int item, int) { kernels_.merge(jobs_[item]); });
}

}  // namespace qspec
