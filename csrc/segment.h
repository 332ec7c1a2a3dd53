#pragma once
#include <cstdint>
#include <span>
#include <vector>

#include "sampler.h"

namespace qspec {

constexpr int32_t kNoHint = -1;  // As NO_HINT in rows.py.

// One sequence's rows in a pass: the fields of rows.Segment.
struct Segment {
  std::vector<int32_t> tokens, pages, window_pages, targets, history, hints;
  int start = 0, outputs = 0, logprobs = -1, prompt_logprobs = -1, tail = 0;
  int state = 0, committed = -1, restore = -1;
  std::vector<std::pair<int, int>> saves;
  bool output_hidden_states = false, drafting = false;
  Sampling sampling;
  std::span<const int32_t> masks, blocks, shortlist;
  std::span<const float> input_hidden_states;
  std::span<float> scores;

  int rows() const { return int(tokens.size()); }
  int end() const { return start + rows(); }
  int32_t hint(int position) const { return hints.empty() ? kNoHint : hints[position - start]; }
  int page_count() const { return (end() + kPageTokens - 1) / kPageTokens; }
};

// The last rows of a segment, as many as are still in the pass.
struct Part {
  const Segment* segment;
  int first_row, rows;

  int start() const { return segment->end() - rows; }
};

}  // namespace qspec
