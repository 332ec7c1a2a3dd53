#pragma once
#include <cstdint>
#include <span>
#include <vector>

#include "sampler.h"

namespace qspec {

// One sequence's rows in a pass: the fields of rows.Segment.
struct Segment {
  std::vector<int32_t> tokens, pages, targets, history;
  int start = 0, outputs = 0, logprobs = -1, prompt_logprobs = -1, tail = 0;
  Sampling sampling;
  std::span<const int32_t> masks, blocks;
  std::span<float> scores;

  int rows() const { return int(tokens.size()); }
  int page_count() const { return (start + rows() + kPageTokens - 1) / kPageTokens; }
};

}  // namespace qspec
