#include "indexer.h"

#include <cmath>

#include "require.h"

namespace qspec {
namespace {

// No rounded query or key is longer, so its codes fit 16 bits and a product fits 32.
constexpr float kLongest = 32700;
constexpr float kRounder = 12582912.0f;  // Adding it to a small float drops the fraction.
constexpr int kRowsTogether = 32;        // They share one reading of the pooled keys.
constexpr int kBlocksAnItem = 64;

int16_t to_code(float x) {
  return int16_t(std::fabs(x) <= INT16_MAX ? x + kRounder - kRounder : 0);  // NaN gives zero.
}

float peak_of(std::span<const float> values) {
  float peak = 1e-20f;
  for (const float value : values) peak = std::max(peak, std::fabs(value));
  return peak;
}

struct Page {
  int16_t *pooled, *keys;
  float* scales;

  Page(const HeadCache& cache, int page)
      : pooled(reinterpret_cast<int16_t*>(key_page(cache, page))),
        keys(reinterpret_cast<int16_t*>(value_page(cache, page))),
        scales(reinterpret_cast<float*>(page_scales(cache, page))) {}
};
static_assert(kPageScaleBytes == kPageTokens * sizeof(float));

}  // namespace

Indexer::Indexer(const Kernels& kernels, Settings settings)
    : kernels_(kernels), at_(std::move(settings)) {
  require(at_.heads > 0 && at_.dim % 2 == 0 && at_.rotary_dim <= at_.dim &&
              int(at_.query_norm.size()) == at_.dim && int(at_.key_norm.size()) == at_.dim,
          "an indexer's heads do not match its norms and its rotation");
  require(at_.block > 0 && kPageTokens % at_.block == 0 && at_.budget >= at_.block,
          "an indexer's block must divide a page, and fit its budget");
  const float length = std::sqrt(float(at_.dim)) * std::max(at_.rope_scale, 1.0f);
  query_factor_ = kLongest / (length * peak_of(at_.query_norm));
  key_factor_ = kLongest / (length * peak_of(at_.key_norm));
}

void Indexer::to_codes(const float* x, const std::vector<float>& norm, float factor,
                       const float* rotation, int16_t* codes) const {
  alignas(64) float y[kMaxHeadDim];
  kernels_.norm(x, norm.data(), at_.dim, at_.eps, Epilogue::kStore, y);
  const int half = at_.rotary_dim / 2;
  for (int i = 0; i < half; i++) {
    const float a = y[i], b = y[half + i];
    y[i] = a * rotation[i] - b * rotation[half + i];
    y[half + i] = b * rotation[i] + a * rotation[half + i];
  }
  for (int i = 0; i < at_.dim; i++) codes[i] = to_code(y[i] * factor);
}

void Indexer::pool_block(const HeadCache& cache, int page, int first_position) const {
  const Page held(cache, page);
  const int first = first_position % kPageTokens;
  float mean[kMaxHeadDim] = {}, rotation[kMaxHeadDim];
  for (int slot = first; slot < first + at_.block; slot++) {
    const float scale = held.scales[slot] / float(at_.block);
    for (int i = 0; i < at_.dim; i++) mean[i] += float(held.keys[slot * at_.dim + i]) * scale;
  }
  at_.rotation_at(first_position, rotation);
  to_codes(mean, at_.key_norm, key_factor_, rotation, held.pooled + first / at_.block * at_.dim);
}

void Indexer::store(Pool& pool, const std::vector<Part>& parts, const HeadCache& cache,
                    Rows source) const {
  for (const Part& part : parts) {
    const int start = part.start(), first_page = start / kPageTokens;
    pool.for_each(part.segment->page_count() - first_page, [&](int item, int) {
      const int page = part.segment->pages[first_page + item], edge = (first_page + item) * kPageTokens;
      const Page held(cache, page);
      const int end = std::min(edge + kPageTokens, part.segment->end());
      for (int position = std::max(edge, start); position < end; position++) {
        const float* key = source[part.first_row + position - start] + at_.heads * at_.dim;
        const int slot = position - edge;
        const float scale = held.scales[slot] = peak_of({key, size_t(at_.dim)}) / kLongest;
        for (int i = 0; i < at_.dim; i++) held.keys[slot * at_.dim + i] = to_code(key[i] / scale);
        if ((position + 1) % at_.block == 0) pool_block(cache, page, position + 1 - at_.block);
      }
    });
  }
}

// Lays each query out in its lane, as index_products takes them.
void Indexer::round_queries(const float* row, const float* rotation, int first_query) {
  for (int head = 0; head < at_.heads; head++) {
    int16_t codes[kMaxHeadDim];
    to_codes(row + head * at_.dim, at_.query_norm, query_factor_, rotation, codes);
    const int query = first_query + head, lane = query % kIndexQueries;
    int16_t* to = queries_.data() + size_t(query - lane) * at_.dim + 2 * lane;
    for (int i = 0; i < at_.dim; i += 2) std::memcpy(to + i * kIndexQueries, codes + i, 4);
  }
}

// Scores the blocks from `first` to `end`, which count through `pages_`, for each row.
void Indexer::score(const Segment& segment, const HeadCache& cache, int rows, int first, int end,
                    float* products) {
  const size_t stride = round_up(rows * at_.heads, kIndexQueries);
  const auto key_of = [&](int block) {
    const Page held(cache, segment.pages[pages_[block / page_blocks()]]);
    return held.pooled + block % page_blocks() * at_.dim;
  };
  const int16_t* keys[kBlocksAnItem];
  for (int i = 0; i < kBlocksAnItem; i++) keys[i] = key_of(std::min(first + i, end - 1));
  for (int block = first; block < end; block += kIndexKeys) {
    // A page's few pooled keys are too short a stream for the processor to fetch by itself.
    for (int next = block + kIndexKeys; next < std::min(block + 2 * kIndexKeys, end); next++)
      for (int i = 0; i < at_.dim; i += 32) __builtin_prefetch(keys[next - first] + i);
    for (size_t query = 0; query < stride; query += kIndexQueries)
      kernels_.index_products(queries_.data() + query * at_.dim, keys + block - first, at_.dim,
                              products + query, stride);
    for (int row = 0; row < rows; row++) {
      float sums[kIndexKeys] = {};
      for (int query = row * at_.heads; query < (row + 1) * at_.heads; query++)
        for (int key = 0; key < kIndexKeys; key++) sums[key] += products[key * stride + query];
      std::copy_n(sums, kIndexKeys, scores_.data() + row * score_stride_ + block);
    }
  }
}

// Takes the best blocks, of equal ones the first, and then the tokens after the last whole block.
void Indexer::pick(std::span<const float> scores, float* ranked, ChosenTokens& choice) const {
  const int wanted = at_.budget / at_.block, own_page = choice.position / kPageTokens;
  std::ranges::copy(scores, ranked);
  std::nth_element(ranked, ranked + wanted - 1, ranked + scores.size(), std::greater());
  const float least = ranked[wanted - 1];
  auto ties = std::count(ranked, ranked + wanted, least);
  const auto show = [&](int page, int first, int count) {
    if (choice.pages.empty() || choice.pages.back() != page) {
      choice.pages.push_back(page);
      choice.visible.push_back(0);
    }
    choice.visible.back() |= uint16_t(((1 << count) - 1) << first);
  };
  for (int block = 0; block < int(scores.size()); block++)
    if (scores[block] > least || (scores[block] == least && ties-- > 0))
      show(pages_[block / page_blocks()], block % page_blocks() * at_.block, at_.block);
  const int written = choice.position % kPageTokens + 1;
  show(own_page, written - written % at_.block, written % at_.block);
}

int Indexer::choose(Pool& pool, const Part& part, std::span<const int32_t> listed,
                    const HeadCache& cache, Rows source, const float* rotations,
                    std::vector<ChosenTokens>& choices) {
  const Segment& segment = *part.segment;
  const int unlisted = (segment.tail - int(listed.size())) * kPageTokens;
  const auto blocks_of = [&](int row) { return (part.start() + row + 1 - unlisted) / at_.block; };
  int whole = 0;
  while (whole < part.rows && blocks_of(whole) <= at_.budget / at_.block) whole++;
  if (whole == part.rows) return whole;
  pages_.assign(listed.begin(), listed.end());
  for (int page = segment.tail; page < segment.page_count(); page++) pages_.push_back(page);

  for (int first = whole; first < part.rows; first += kRowsTogether) {
    const int rows = std::min(part.rows - first, kRowsTogether), blocks = blocks_of(first + rows - 1);
    const size_t queries = round_up(rows * at_.heads, kIndexQueries), done = choices.size();
    score_stride_ = round_up(blocks, kBlocksAnItem);
    const size_t each = std::max(score_stride_, kIndexKeys * queries);
    float* scratch = scratch_.reserve(each * pool.size());
    queries_.reserve(queries * at_.dim);
    scores_.reserve(rows * score_stride_);
    for (int row = first; row < first + rows; row++) {
      ChosenTokens& choice = choices.emplace_back(&segment, part.first_row + row, part.start() + row);
      // The workers must not throw, so they allocate nothing.
      choice.pages.reserve(at_.budget / at_.block + 1);
      choice.visible.reserve(choice.pages.capacity());
    }
    pool.for_each(rows, [&](int row, int) {
      const size_t at = choices[done + row].row;
      round_queries(source[at], rotations + at * at_.rotary_dim, row * at_.heads);
    });
    pool.for_each(int(score_stride_ / kBlocksAnItem), [&](int item, int thread) {
      const int block = item * kBlocksAnItem;
      score(segment, cache, rows, block, std::min(block + kBlocksAnItem, blocks), scratch + each * thread);
    });
    pool.for_each(rows, [&](int row, int thread) {
      const std::span scores(scores_.data() + row * score_stride_, size_t(blocks_of(first + row)));
      pick(scores, scratch + each * thread, choices[done + row]);
    });
  }
  return whole;
}

}  // namespace qspec
