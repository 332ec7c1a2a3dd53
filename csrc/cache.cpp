#include "cache.h"

#include "require.h"

namespace qspec {
namespace {

// Queries that share one reading of a head's keys and values.
constexpr int kJobQueries = 96;
// The trailing rows whose attention makes up the page scores.
constexpr int kScoredRows = 8;

}  // namespace

Cache::Cache(const Kernels& kernels, Pool& pool, Heads heads, int layers, int pages)
    : kernels_(kernels),
      pool_(pool),
      heads_(heads),
      layers_(layers),
      pages_(pages),
      page_size_(size_t(kPageTokens) * heads.padded_dim),
      slab_stride_(page_size_ * 2 * kSlabPages * heads.kv_count * layers),
      region_(round_up(pages, kSlabPages) / kSlabPages * slab_stride_ * sizeof(uint16_t)) {}

std::span<uint16_t> Cache::halves() const {
  return {reinterpret_cast<uint16_t*>(region_.data()),
          round_up(pages_, kSlabPages) / kSlabPages * slab_stride_};
}

HeadCache Cache::head(int layer, int kv_head) const {
  const size_t index = size_t(layer) * heads_.kv_count + kv_head;
  return {halves().data() + index * 2 * kSlabPages * page_size_, slab_stride_, page_size_};
}

void Cache::check(const Segment& segment) const {
  require(segment.page_count() <= int(segment.pages.size()), "a segment has too few pages");
  for (const int32_t page : segment.pages)
    require(page >= 0 && page < pages_, "a page is outside the cache");
  const size_t lists = size_t(layers_) * heads_.kv_count;
  require(segment.tail >= 0 && segment.tail <= segment.start / kPageTokens,
          "a sparse view must include the segment's own pages");
  require(segment.blocks.size() % lists == 0, "blocks must be [layers, KV heads, count]");
  const size_t count = segment.blocks.size() / lists;
  for (size_t i = 0; i < segment.blocks.size(); i++)
    require(segment.blocks[i] > (i % count ? segment.blocks[i - 1] : -1) &&
                segment.blocks[i] < segment.tail,
            "blocks must ascend and end before the tail");
  require(segment.scores.empty() ||
              (segment.tail == 0 && segment.scores.size() == lists * segment.page_count()),
          "scores must be [layers, KV heads, pages], and need full attention");
}

void Cache::store(const std::vector<Segment>& segments, int layer, const StoreJob& job, Rows qkv,
                  const float* rotations) {
  // One item a page and head: two threads in one key page would fight over every line of it.
  stretches_.clear();
  int row = 0;
  for (const Segment& segment : segments)
    for (int i = 0; i < segment.rows();) {
      const int count = std::min(segment.rows() - i, kPageTokens - (segment.start + i) % kPageTokens);
      stretches_.push_back({&segment, row, segment.start + i, count});
      i += count;
      row += count;
    }
  pool_.for_each(int(stretches_.size()) * heads_.kv_count, [&](int item, int) {
    const Stretch& at = stretches_[item / heads_.kv_count];
    const int kv_head = item % heads_.kv_count, page = at.segment->pages[at.first / kPageTokens];
    for (int i = 0; i < at.count; i++)
      kernels_.store_kv(job, qkv.data + (at.row + i) * qkv.stride, kv_head,
                        rotations + size_t(at.row + i) * job.rotary_dim, head(layer, kv_head), page,
                        at.first % kPageTokens + i);
  });
}

void Cache::attend(const std::vector<Segment>& segments, int layer, int window, Rows qkv,
                   Rows target) {
  const int group = heads_.count / heads_.kv_count;
  const auto partial_size = [&](const AttendJob& job) {
    return size_t(job.span_count) * job.query_count * (heads_.padded_dim + kPartialExtra);
  };
  jobs_.clear();
  size_t largest = 0, total = 0;
  int row = 0, spans = 0;
  for (const Segment& segment : segments) {
    const int queries = segment.rows() * group;
    for (int kv_head = 0; kv_head < heads_.kv_count; kv_head++) {
      const size_t list = size_t(layer) * heads_.kv_count + kv_head;
      AttendJob job{};
      job.heads = heads_;
      job.cache = head(layer, kv_head);
      job.queries = qkv.data + row * qkv.stride + kv_head * group * heads_.dim;
      job.target = target.data + row * target.stride + kv_head * group * heads_.dim;
      job.query_stride = qkv.stride;
      job.target_stride = target.stride;
      job.start = segment.start;
      job.window = window;
      job.pages = segment.pages.data();
      job.block_count = int(segment.blocks.size() / (size_t(layers_) * heads_.kv_count));
      job.blocks = segment.blocks.data() + list * job.block_count;
      job.tail = segment.tail;
      job.last_head = kv_head + 1 == heads_.kv_count;
      // From the end, so that the scored rows fall in one job.
      for (int end = queries; end > 0; end -= kJobQueries) {
        job.first_query = std::max(0, end - kJobQueries);
        job.query_count = end - job.first_query;
        const int oldest = window ? segment.start + job.first_query / group - window + 1 : 0;
        const int last_page = (segment.start + (end - 1) / group) / kPageTokens;
        job.first_span = job.tail ? 0 : std::max(0, oldest) / (kSpanPages * kPageTokens);
        job.span_count = (job.block_count + last_page - job.tail) / kSpanPages + 1 - job.first_span;
        const bool scored = end == queries && !segment.scores.empty();
        job.scores = scored ? segment.scores.data() + list * segment.page_count() : nullptr;
        job.first_scored_query = job.query_count - kScoredRows * group;
        jobs_.push_back(job);
        largest = std::max(largest, partial_size(job));
        total += partial_size(job);
        spans += job.span_count;
      }
    }
    row += segment.rows();
  }

  const int count = int(jobs_.size());
  if (count >= 8 * pool_.size() || spans == count) {
    float* partials = partials_.reserve(largest * pool_.size());
    pool_.for_each(count, [&](int item, int thread) {
      AttendJob job = jobs_[item];
      job.partials = partials + largest * thread;
      for (int span = 0; span < job.span_count; span++) kernels_.attend(job, span);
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
    kernels_.attend(jobs_[spans_[item].first], spans_[item].second);
  });
  pool_.for_each(count, [&](int item, int) { kernels_.merge(jobs_[item]); });
}

}  // namespace qspec
