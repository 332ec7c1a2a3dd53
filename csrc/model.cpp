#include "model.h"

#include <chrono>

#include "default_floats.h"
#include "dispatch.h"
#include "require.h"

namespace qspec {
namespace {

constexpr int kMaxRows = 1 << 16, kMaxThreads = 1024, kMaxStates = 1 << 20;

int checked_threads(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "threads must be between 1 and 1024");
  return threads;
}

}  // namespace

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Model::Model(const std::string& isa, int threads, Integers widths, float eps)
    : kernels_(kernels_named(isa)),
      widths_(std::move(widths)),
      eps_(eps),
      pool_(std::make_shared<Pool>(checked_threads(threads))) {
  for (const int width : widths_) require(width > 0 && width <= kMaxWidth, "bad buffer width");
  require(int(widths_.size()) > kLogits, "a buffer must hold the logits");
  arenas_.resize(threads);
  buffers_.resize(widths_.size());
  for (int thread = 0; thread < threads; thread++) samplers_.emplace_back(kernels_, vocab());
}

Rows Model::rows_of(int buffer) const {
  // The odd line keeps the rows of a tile out of each other's cache sets.
  return {buffers_[buffer].data(), round_up(widths_[buffer], 32) + 16};
}

int Model::width_of(int buffer) const {
  require(buffer >= 0 && buffer < int(widths_.size()), "no such buffer");
  require(picked_ || buffer != kLogits, "logits are written only for picked rows");
  return widths_[buffer];
}

void Model::require_width(int buffer, int width) const {
  require(width <= width_of(buffer), "an op does not fit its buffer");
}

void Model::share_threads(const Model& other) {
  require(!cache_ && other.pool_->size() == pool_->size(),
          "threads are shared before the cache is made, between models that have as many");
  pool_ = other.pool_;
}

void Model::allocate_cache(int pages, int window_pages, int states) {
  for (const int count : {pages, window_pages})
    require(count > 0 && count <= kMaxPosition / kPageTokens, "bad number of cache pages");
  require(states > 0 && states <= kMaxStates, "bad number of states");
  cache_ = std::make_unique<Cache>(kernels_, *pool_, cache_shapes_, pages, window_pages);
  if (!state_layouts_.empty() || !ring_sizes_.empty())
    states_ = std::make_unique<States>(kernels_, *pool_, state_layouts_, ring_sizes_, states);
}

std::span<char> Model::cache() const {
  require(bool(cache_), "the cache is not allocated");
  return cache_->memory();
}

void Model::check(const Segment& segment) const {
  require(!segment.tokens.empty() && segment.tokens.size() <= size_t(kMaxRows) &&
              segment.start >= 0 && segment.start <= kMaxPosition,
          "a segment needs tokens and a start");
  require(segment.outputs >= int(segment.targets.size()) && segment.outputs <= segment.rows(),
          "a segment's outputs must cover its targets and fit its rows");
  require(outputs_hidden_states_ || !segment.output_hidden_states,
          "this program outputs no hidden states");
  require(segment.input_hidden_states.size() == segment.tokens.size() * input_width_,
          "a draft head, and nothing else, takes a hidden state for each token");
  for (const int32_t block : segment.shortlist)
    require(block >= 0 && block <= (vocab() - 1) / kShortlistBlock, "a shortlist is out of range");
  const auto check_token = [&](int32_t token) {
    require(token >= 0 && token < vocab(), "a token id is outside the vocabulary");
  };
  for (const auto* list :
       {&segment.tokens, &segment.targets, &segment.history, &segment.sampling.banned})
    for (const int32_t token : *list) check_token(token);
  for (const auto& entry : segment.sampling.logit_bias) check_token(entry.first);
  require(segment.hints.empty() || segment.hints.size() == segment.tokens.size(),
          "hints must be one for each row");
  for (const int32_t hint : segment.hints)
    if (hint != kNoHint) check_token(hint);
  require(segment.history.empty() || int(segment.history.size()) == segment.start + segment.rows(),
          "a history must end with the segment");
  const size_t chosen = segment.outputs - segment.targets.size();
  require(segment.masks.empty() || segment.masks.size() == chosen * ((vocab() + 31) / 32),
          "masks must have one row of bits for each token to choose");
  require(segment.sampling.id_limit > 0, "the limit on ids must leave a token to choose");
  cache_->check(segment);
}

int Model::run_ops(const std::vector<Segment>& segments, int bits, bool first_plane) {
  require(bits == 4 || bits == 8 || bits == 16, "activations have 4, 8 or 16 bits");
  require(cache_ && picked_ && !segments.empty(), "a pass needs a program, a cache and rows");
  tokens_.clear();
  hints_.clear();
  parts_.clear();
  int outputs = 0;
  for (const Segment& segment : segments) {
    check(segment);
    parts_.push_back({&segment, int(tokens_.size()), segment.rows()});
    tokens_.insert(tokens_.end(), segment.tokens.begin(), segment.tokens.end());
    for (int at = segment.start; at < segment.end(); at++) hints_.push_back(segment.hint(at));
    require(tokens_.size() <= size_t(kMaxRows), "a pass has too many rows");
    outputs += segment.outputs;
    std::fill(segment.scores.begin(), segment.scores.end(), 0.0f);
  }
  if (states_) states_->check(segments);
  bits_ = bits;
  first_plane_ = first_plane;
  rows_ = int(tokens_.size());
  for (int buffer = 0; buffer < int(buffers_.size()); buffer++) {
    const int rows = buffer == kLogits ? std::max(outputs, 1) : rows_;
    buffers_[buffer].reserve(rows * rows_of(buffer).stride);
  }
  for (Rope& rope : ropes_) rope.current = false;
  hidden_states_.clear();
  attention_seconds_ = 0;
  for (const auto& op : ops_) op();
  if (states_) states_->finish(segments);
  return outputs;
}

std::vector<Draw> Model::draws_of(const std::vector<Segment>& segments) const {
  std::vector<Draw> draws;
  for (const Segment& segment : segments)
    for (int i = 0; i < segment.outputs; i++) {
      const int position = segment.start + segment.rows() - segment.outputs + i + 1;
      const int chosen = i - int(segment.targets.size());
      Draw draw{&segment.sampling, position, -1, segment.logprobs, {}, nullptr, segment.drafting};
      if (chosen < 0) {
        draw.target = segment.targets[i];
        draw.logprobs = segment.prompt_logprobs;
      } else if (!segment.masks.empty()) {
        draw.mask = segment.masks.data() + size_t(chosen) * ((vocab() + 31) / 32);
      }
      if (!segment.history.empty()) draw.history = std::span(segment.history).first(position);
      draws.push_back(draw);
    }
  return draws;
}

int Model::forward(const std::vector<Segment>& segments, int bits, bool first_plane) {
  const DefaultFloats floats;
  const int outputs = run_ops(segments, bits, first_plane);
  if (head_) run_whole_head();
  return outputs;
}

std::vector<Choice> Model::run(const std::vector<Segment>& segments, int bits, bool first_plane) {
  const DefaultFloats floats;
  run_ops(segments, bits, first_plane);
  const std::vector<Draw> draws = draws_of(segments);
  std::vector<Choice> choices = head_ ? choose_by_output_head(draws) : choose(draws);
  if (std::ranges::any_of(draws, [](const Draw& draw) { return draw.logprobs >= 0; }))
    pool_->for_each(int(draws.size()), [&](int row, int thread) {
      samplers_[thread].score(logits()[row], draws[row], choices[row]);
    });
  return choices;
}

std::vector<Choice> Model::choose(std::span<const Draw> draws) {
  std::vector<Choice> choices(draws.size());
  pool_->for_each(int(draws.size()), [&](int row, int thread) {
    choices[row] = samplers_[thread].choose(logits()[row], draws[row]);
  });
  return choices;
}

double read_bandwidth(const std::string& isa, int threads, size_t bytes) {
  constexpr size_t kChunk = 1 << 20;
  const Kernels& kernels = kernels_named(isa);
  Pool pool(checked_threads(threads));
  const int chunks = int(bytes / kChunk) + 1;
  const Region region(chunks * kChunk);
  pool.for_each(chunks, [&](int i, int) { std::memset(region.data() + i * kChunk, 1, kChunk); });
  std::vector<double> times;
  for (int repeat = 0; repeat < 5; repeat++) {
    const double start = seconds_now();
    pool.for_each(chunks, [&](int i, int) { kernels.read(region.data() + i * kChunk, kChunk); });
    times.push_back(seconds_now() - start);
  }
  std::sort(times.begin(), times.end());
  return double(chunks * kChunk) / times[2];
}

}  // namespace qspec
