#pragma once
#include <functional>
#include <span>
#include <vector>

#include "cache.h"

namespace qspec {

// Chooses the blocks of tokens that each row attends to. `Indexer` in core/ops.py says how.
//
// Its cache has one head of 16 bits. A value page holds each token's key as it came, with the 16
// scales as floats, since any block may have to be pooled again after a rejected draft. A key page
// begins with the pooled key of each whole block. Scores are sums of exact products of what the
// cache holds, so a row makes the same choice in any pass.
class Indexer {
 public:
  struct Settings {
    int heads, dim, block, budget, rotary_dim;
    float eps, rope_scale;
    std::vector<float> query_norm, key_norm;
    std::function<void(int position, float* rotation)> rotation_at;
  };
  Indexer(const Kernels& kernels, Settings settings);

  // Writes the keys of these rows, which follow their queries in `source`.
  void store(Pool& pool, const std::vector<Part>& parts, const HeadCache& cache, Rows source) const;
  // Adds a choice for each of the part's rows that has more whole blocks than fit the budget, and
  // returns how many rows come before those. Of the pages before the segment's tail, it chooses
  // among the `listed` ones. `rotations` is as for Cache::store.
  int choose(Pool& pool, const Part& part, std::span<const int32_t> listed, const HeadCache& cache,
             Rows source, const float* rotations, std::vector<ChosenTokens>& choices);

 private:
  int page_blocks() const { return kPageTokens / at_.block; }
  void pool_block(const HeadCache& cache, int page, int first_position) const;
  void to_codes(const float* x, const std::vector<float>& norm, float factor, const float* rotation,
                int16_t* codes) const;
  void round_queries(const float* row, const float* rotation, int first_query);
  void score(const Segment& segment, const HeadCache& cache, int rows, int first, int end,
             float* products);
  void pick(std::span<const float> scores, float* ranked, ChosenTokens& choice) const;

  const Kernels& kernels_;
  Settings at_;
  // A norm bounds the length of a query and of a key, so one factor rounds them all.
  float query_factor_, key_factor_;

  // For the rows that are being scored.
  std::vector<int32_t> pages_;  // Those that may be chosen from.
  size_t score_stride_ = 0;
  Scratch<int16_t> queries_;
  Scratch<float> scores_, scratch_;
};

}  // namespace qspec
