// The output head in two stages. output_head.h says why no choice depends on which runs first.
#include <cmath>

#include "../model.h"
#include "../require.h"

namespace qspec {
namespace {

// A larger top_k is served by the whole head, with no bounds.
constexpr int kMostRanked = 128;
// Below this, neither a logit nor the square of its deviation can overflow.
constexpr float kLargestReach = 1e15f;
// A tile on its own takes nearly three times as long as one in a stream, and the first stage saves
// half of the head. So it pays only while fewer than this share of the tiles have to be finished.
constexpr float kMostFinishedShare = 0.18f;
// What a pass in two stages finds has this weight. A whole pass finds nothing, and lowers the count
// a little so that two stages are tried again.
constexpr float kNewWeight = 1.0f / 16, kForgetting = 0.998f;
constexpr int kTokensAnItem = 1 << 11;

// The nucleus of a whole vocabulary depends on every logit.
bool is_bounded(const Sampling& s) {
  return s.ranked_tokens() <= kMostRanked && (s.temperature == 0 || s.top_k > 0 || s.top_p >= 1);
}

// Measures each span of a row as the head's weights meet it. Returns whether all are in range.
bool measure_reaches(const OutputHead& head, const float* x, const Floats& gain, float eps, Floats& reaches) {
  double total = 0;
  for (size_t i = 0; i < gain.size(); i++) total += double(x[i]) * x[i];
  const double mean_square = eps < 0 ? 1 : total / double(gain.size()) + eps;
  bool in_range = true;
  for (size_t span = 0, i = 0; span < reaches.size(); span++) {
    double sum = 0;
    for (; int(i) < head.span_ends[span]; i++) sum += double(x[i]) * gain[i] * x[i] * gain[i];
    reaches[span] *= float(std::sqrt(sum / mean_square));
    in_range &= reaches[span] * head.largest_scale < kLargestReach;
  }
  return in_range;
}

// Turns estimates into bounds, for at most kTokensAnItem tokens. The spans' errors are independent.
void add_reach(const OutputHead& head, const Floats& reaches, int first, int count, float* x) {
  float squares[kTokensAnItem];
  std::fill_n(squares, count, 0.0f);
  const size_t vocab = head.scales.size() / reaches.size();
  for (size_t span = 0; span < reaches.size(); span++) {
    const float reach = reaches[span], *scales = &head.scales[span * vocab + first];
    for (int i = 0; i < count; i++) squares[i] += (reach * scales[i]) * (reach * scales[i]);
  }
  for (int i = 0; i < count; i++) x[i] += std::sqrt(squares[i]);
}

}  // namespace

void Model::add_output_head(int index, float cap, Integers span_ends, Floats scales) {
  const Linear& linear = linear_at(index);
  const Packed& packed = linear.weights->packed();
  require(!head_ && linear.target == kLogits && !linear.column && packed.outputs == vocab() &&
              linear.epilogue == Epilogue::kStore && linear.permutation.empty() && packed.second_bytes,
          "an output head has two planes, and makes all the logits");
  require(!span_ends.empty() && std::ranges::is_sorted(span_ends) && span_ends.back() == packed.inputs &&
              scales.size() == span_ends.size() * vocab(),
          "an output head has a scale for each token and span of its columns");
  float largest = 0;
  for (const float scale : scales) largest = scale > largest || std::isnan(scale) ? scale : largest;
  head_ = std::make_unique<OutputHead>();
  head_->linear = index, head_->cap = cap, head_->largest_scale = largest;
  head_->span_ends = std::move(span_ends), head_->scales = std::move(scales);
  link_linear(index);
}

// Decides which stage runs for every token, and which rows need the other too.
void Model::plan_output_head(std::span<const Draw> draws) {
  OutputHead& head = *head_;
  const Linear& linear = linears_[head.linear];
  const int tiles = linear.weights->packed().tiles;
  head.ranked_tokens = head.finished_tiles = 0;
  head.whole = !rows_, head.lowered = false;
  head.rows.resize(rows_);
  for (int i = 0; i < rows_; i++) {
    const Draw& draw = draws[i];
    OutputHead::Row& row = head.rows[i];
    row.open = draw.target < 0 && is_bounded(*draw.sampling);
    if (row.open) {
      const float deviations = draw.drafting ? kDraftDeviations : kBoundDeviations;
      row.reaches.assign(head.span_ends.size(), deviations * OutputHead::kLowBitsDeviation);
      row.open = measure_reaches(head, rows_of(linear.source)[i], linear.gain, linear.eps, row.reaches);
      head.ranked_tokens += draw.sampling->ranked_tokens();
    }
    head.whole |= !row.open || draw.logprobs >= 0;
  }
  // Many rows are bound by the multipliers, and an estimate spares those only if it is narrower.
  const int groups = (rows_ + kernels_.linear.tile_rows - 1) / kernels_.linear.tile_rows;
  const float expected_tiles = head.tiles_a_ranked_token * float(head.ranked_tokens);
  head.whole |= (groups > 1 && bits_ <= OutputHead::kEstimateBits) ||
                expected_tiles > kMostFinishedShare * float(groups) * float(tiles);
  for (int i = 0; i < rows_; i++) {
    OutputHead::Row& row = head.rows[i];
    row.open &= !(head.whole && draws[i].drafting);
    row.tiles.assign(row.open ? tiles : 0, TileState::kUnfinished);
  }
}

std::vector<Choice> Model::choose_by_output_head(std::span<const Draw> draws) {
  plan_output_head(draws);
  return head_->whole ? choose_from_whole_head(draws) : choose_from_estimates(draws);
}

std::vector<Choice> Model::choose_from_estimates(std::span<const Draw> draws) {
  OutputHead& head = *head_;
  run_linear(linears_[head.linear], OutputHead::kEstimateBits, true);
  // The highest bounds would often be those of unlikely tokens that only have large scales.
  want_tiles(draws, Contest::kLeaders);
  bound_and_cap_rows(true);
  finish_contests(draws);
  const float found = float(head.finished_tiles) / float(head.ranked_tokens);
  head.tiles_a_ranked_token += kNewWeight * (found - head.tiles_a_ranked_token);

  // A draft's lead over the runner-up is its confidence, and a mere bound would understate it.
  const int width = 2 * kernels_.lanes;
  for (int i = 0; i < rows_; i++)
    for (int tile = 0; draws[i].drafting && tile < int(head.rows[i].tiles.size()); tile++)
      if (head.rows[i].tiles[tile] != TileState::kFinished)
        std::fill_n(logits()[i] + tile * width, width, -INFINITY);
  return choose(draws);
}

// Nearly always, no token that decided a choice is above its bound, and nothing more is needed.
std::vector<Choice> Model::choose_from_whole_head(std::span<const Draw> draws) {
  head_->tiles_a_ranked_token *= kForgetting;
  run_whole_head();
  std::vector<Choice> choices = choose(draws);
  const int width = 2 * kernels_.lanes;
  for (int i = 0; i < rows_; i++)
    for (const int32_t token : choices[i].deciding)
      if (head_->rows[i].open) head_->rows[i].tiles[token / width] = TileState::kWanted;
  finish_wanted_tiles();
  if (!head_->lowered) return choices;
  finish_contests(draws);
  choices = choose(draws);
  run_whole_head();  // Log-probabilities are of the logits as they were.
  return choices;
}

void Model::run_whole_head() {
  run_linear(linears_[head_->linear], bits_, false);
  if (head_->cap != 0) bound_and_cap_rows(false);
}

void Model::bound_and_cap_rows(bool bound) {
  const int items = (vocab() + kTokensAnItem - 1) / kTokensAnItem;
  pool_->for_each(rows_ * items, [&](int item, int) {
    const int row = item % rows_, first = item / rows_ * kTokensAnItem;
    const int count = std::min(vocab() - first, int(kTokensAnItem));
    if (bound) add_reach(*head_, head_->rows[row].reaches, first, count, logits()[row] + first);
    if (head_->cap != 0) kernels_.soft_cap(head_->cap, count, logits()[row] + first);
  });
}

void Model::want_tiles(std::span<const Draw> draws, Contest contest) {
  pool_->for_each(rows_, [&](int i, int thread) {
    if (OutputHead::Row& row = head_->rows[i]; row.open)
      samplers_[thread].want_contenders(logits()[i], draws[i], contest, row.tiles);
  });
}

void Model::finish_contests(std::span<const Draw> draws) {
  finish_wanted_tiles();
  for (const Contest contest : {Contest::kRank, Contest::kNoise}) {
    want_tiles(draws, contest);
    finish_wanted_tiles();
  }
}

void Model::finish_wanted_tiles() {
  for (int first = 0; first < rows_; first += kernels_.linear.tile_rows)
    finish_tiles(first, std::min(rows_ - first, kernels_.linear.tile_rows));
}

// Runs the other stage for one group of rows, on the tiles that any of them wants.
void Model::finish_tiles(int first, int count) {
  OutputHead& head = *head_;
  head.wanted.clear();
  for (const OutputHead::Row& row : std::span(head.rows).subspan(first, count))
    for (int tile = 0; tile < int(row.tiles.size()); tile++)
      if (row.tiles[tile] == TileState::kWanted) head.wanted.push_back(tile);
  if (head.wanted.empty()) return;
  std::ranges::sort(head.wanted);
  head.wanted.erase(std::ranges::unique(head.wanted).begin(), head.wanted.end());
  head.finished_tiles += int(head.wanted.size());

  const Linear& linear = linears_[head.linear];
  LinearJob job = job_of(linear, head.whole ? OutputHead::kEstimateBits : bits_, head.whole);
  job.rows = count, job.row_groups = 1;
  job.source = rows_of(linear.source).from(first);
  job.prepared = prepared_.reserve(count * job.weights.row_bytes);
  float* input = row_scratch_.reserve(job.weights.inputs);
  for (int row = 0; row < count; row++) kernels_.linear.prepare(job, row, input);

  const int width = 2 * kernels_.lanes;
  float* scratch = head.finished.reserve(size_t(count) * width * pool_->size());
  pool_->for_each(int(head.wanted.size()), [&](int item, int thread) {
    // The tile is run as a matrix of its own, so that it can be stored beside the row's values.
    const int tile = head.wanted[item], token = tile * width, tokens = std::min(width, vocab() - token);
    LinearJob own = job;
    own.weights.tile_data += tile, own.weights.second_data += tile;
    own.weights.tiles = 1, own.weights.outputs = tokens;
    if (own.bias) own.bias += token;
    own.target = {scratch + size_t(count) * width * thread, size_t(width)};
    kernels_.linear.multiply(own, 0);
    for (int i = first; i < first + count; i++) {
      OutputHead::Row& row = head.rows[i];
      if (!row.open || row.tiles[tile] != TileState::kWanted) continue;
      row.tiles[tile] = TileState::kFinished;
      float *other = own.target[i - first], *values = logits()[i] + token;
      if (head.whole) add_reach(head, row.reaches, token, tokens, other);
      if (head.cap != 0) kernels_.soft_cap(head.cap, tokens, other);
      for (int j = 0; j < tokens; j++)
        if (other[j] < values[j]) {
          values[j] = other[j];
          if (head.whole) head.lowered = true;
        }
    }
  });
}

}  // namespace qspec
