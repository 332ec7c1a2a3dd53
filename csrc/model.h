#pragma once
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cache.h"
#include "output_head.h"
#include "states.h"
#include "weights.h"

namespace qspec {

using Floats = std::vector<float>;
using Integers = std::vector<int32_t>;

// Runs the op list of a program.Program: one call a pass. Not for two threads at once.
// The ops are in ops/, and core/ops.py says what each means.
class Model {
 public:
  Model(const std::string& isa, int threads, Integers widths, float eps);

  // These return the number by which ops name what they define.
  int define_weights(const std::vector<StoredRun>& runs, int outputs, bool gated, bool whole);
  // The other model must outlive this one.
  int borrow_weights(const Model& other, int weights);
  int define_linear(int weights, int source, int target, int column, int epilogue, int activation,
                    bool normed, int hadamard, Integers permutation, Floats gain, Floats bias);
  int define_cache(int kv_heads, int dim, int window, int bits, Floats shift, Floats sizes);
  int define_rope(Floats frequencies, float scale);
  int define_state(int key_heads, int value_heads, int key_dim, int value_dim, int taps);
  int define_indexer(int cache, int source, int heads, int rope, int block, int budget,
                     Floats query_norm, Floats key_norm);

  void add_embed(int weights, int target, int first_token, bool hints);
  void add_hidden_states_in(int target);
  void add_linear(int linear);
  // Three linears for each expert: the gate, the up (or -1 if the gate includes it) and the down.
  void add_experts(int scores, int target, int active, bool among_chosen, bool sigmoid,
                   int epilogue, Floats scales, Floats choice_bias, Integers linears);
  void add_store_kv(int cache, int source, int heads, int rope, Floats query_norm, Floats key_norm,
                    bool value_norm, bool queries_only);
  void add_attend(int cache, int source, int target, int heads, float divisor, int first,
                  bool causal, Floats sinks, int indexer);  // The indexer is -1 if there is none.
  void add_short_conv(int source, int target, int dilation, bool gated, Floats weights, Floats bias);
  void add_delta_net(int state, int source, int rates, int target, Floats taps, Floats decay_rates,
                     Floats decay_biases, Floats norm, int gate);
  void add_norm(int source, int target, int epilogue, Floats weight);
  void add_gate(int source, int target, int activation);
  void add_scale(int target, float factor);
  void add_scale_by_position(int target, int columns, float gain, int step);
  // In these, `gates` is -1 if there are none.
  void add_norm_streams(int streams, int source, int target, Floats weight);
  void add_mix_streams(int streams, int source, int target, int gates);
  void add_spread_over_streams(int source, int target, int gates, float scale, int epilogue);
  void add_match_streams(int streams, int source, int other, int target);
  void add_soft_cap(int target, float cap);
  // Three numbers for each span: its buffer, its first column and its columns.
  void add_gather(int target, Integers spans);
  void add_scatter(int source, int target, Integers ids);
  void add_boost(int source, int target);
  void add_pick(Integers buffers);
  void add_hidden_states_out(int source, Floats norm, Integers buffers);
  // Ends a program with a linear op whose weights are in two planes, and a soft cap unless it is 0.
  void add_output_head(int linear, float cap, Integers span_ends, Floats scales);

  // Runs on the other model's workers. Two sets would spin against each other between passes.
  void share_threads(const Model& other);
  void allocate_cache(int pages, int window_pages, int states);

  // An entry is what one page or slot number holds of some of these kinds (entries.cpp).
  enum EntryKind { kFullPage = 1, kWindowPage = 2, kState = 4 };
  size_t entry_bytes(int kinds) const;
  // Another thread may call this during a pass.
  void export_entry(int kinds, int entry, std::span<char> out) const;
  void import_entry(int kinds, int entry, int position, std::span<const char> data);

  // Leaves one row of logits for each of the segments' outputs, and returns how many there are.
  int forward(const std::vector<Segment>& segments, int bits, bool first_plane);
  // Runs the same pass, and makes one choice for each output. It may leave only bounds of logits.
  std::vector<Choice> run(const std::vector<Segment>& segments, int bits, bool first_plane);

  Rows logits() const { return rows_of(kLogits); }
  // The hidden states that segments asked forward() for, one row after another.
  std::span<float> hidden_states() { return hidden_states_; }
  int vocab() const { return widths_[kLogits]; }
  std::span<char> cache() const;
  size_t weight_bytes() const { return weight_bytes_; }
  size_t second_plane_bytes() const { return second_plane_bytes_; }
  double attention_seconds() const { return attention_seconds_; }

 private:
  static constexpr int kLogits = 4;
  static constexpr int kMaxWidth = 1 << 22, kMaxPosition = 1 << 28;
  static constexpr int kShortlistBlock = 32;
  struct Linear;
  // What a linear op reads, so that the one before it can fetch that without following a pointer.
  struct Coming {
    const Linear* linear;
    const Weights* weights;
    Packed packed;
    std::span<const float> gain;
    std::span<const int32_t> permutation;
  };
  struct Linear {
    const Weights* weights;
    int source, target, column;
    Epilogue epilogue;
    Activation activation;
    float eps;
    int hadamard;
    Integers permutation;
    Floats gain, bias;
    Coming next{};  // The linear op that runs after this one.
  };
  struct Rope {
    Floats frequencies;
    float scale;
    Scratch<float> rotations;
    bool current = false;  // Whether `rotations` are those of the rows now in the pass.
    // Writes the cosines, then the sines.
    void rotation_at(int position, float* rotation) const;
  };
  struct Experts;
  struct Indexing;

  Rows rows_of(int buffer) const;
  int width_of(int buffer) const;
  void require_width(int buffer, int width) const;
  const Weights& weights_at(int index) const;
  const Linear& linear_at(int index) const;
  std::vector<std::span<char>> entry_ranges(int kinds, int entry) const;
  Heads heads_of(int cache, int count) const;
  void check(const Segment& segment) const;
  int run_ops(const std::vector<Segment>& segments, int bits, bool first_plane);
  std::vector<Draw> draws_of(const std::vector<Segment>& segments) const;
  std::vector<Choice> choose(std::span<const Draw> draws);
  void plan_output_head(std::span<const Draw> draws);
  std::vector<Choice> choose_by_output_head(std::span<const Draw> draws);
  std::vector<Choice> choose_from_estimates(std::span<const Draw> draws);
  std::vector<Choice> choose_from_whole_head(std::span<const Draw> draws);
  void run_whole_head();
  void bound_and_cap_rows(bool bound);
  void want_tiles(std::span<const Draw> draws, Contest contest);
  void finish_contests(std::span<const Draw> draws);
  void finish_wanted_tiles();
  void finish_tiles(int first, int count);
  void keep_rows(const Integers& buffers, bool with_hidden);
  const float* rotations(Rope& rope);
  void link_linear(int index);
  LinearJob job_of(const Linear& linear, int bits, bool first_plane) const;
  bool choose_tiles(const Packed& head);
  void run_linear(const Linear& linear, int bits, bool first_plane);
  void attend_indexed(int indexer, int cache, const AttendJob& common, Rows qkv, Rows target);
  void route(Experts& experts);
  void run_experts(Experts& experts, int step, Rows source, Rows target);
  void mix_experts(const Experts& experts, Rows outputs);

  // Calls body(row) for each row. Little work is not worth waking the other threads for.
  template <class Body>
  void for_rows(const Body& body) {
    constexpr int kRowsAnItem = 8;
    pool_->for_each((rows_ + kRowsAnItem - 1) / kRowsAnItem, [&](int item, int) {
      const int end = std::min(rows_, (item + 1) * kRowsAnItem);
      for (int row = item * kRowsAnItem; row < end; row++) body(row);
    });
  }

  const Kernels& kernels_;
  Integers widths_;
  float eps_;
  std::shared_ptr<Pool> pool_;
  std::vector<Planes> arenas_;
  Planes whole_arena_;
  std::vector<std::shared_ptr<const Weights>> weights_;
  std::deque<Linear> linears_;
  Linear* last_linear_ = nullptr;
  std::deque<Rope> ropes_;
  std::vector<std::shared_ptr<Indexing>> indexings_;
  std::vector<CacheShape> cache_shapes_;
  std::vector<DeltaLayout> state_layouts_;
  std::vector<size_t> ring_sizes_;
  std::vector<std::function<void()>> ops_;
  std::unique_ptr<OutputHead> head_;
  bool picked_ = false, outputs_hidden_states_ = false;
  int input_width_ = 0;
  size_t weight_bytes_ = 0, second_plane_bytes_ = 0;
  std::unique_ptr<Cache> cache_;
  std::unique_ptr<States> states_;

  // The pass that is running.
  std::vector<Part> parts_;
  int bits_ = 0, rows_ = 0;
  bool first_plane_ = false;
  Integers tokens_, hints_, tiles_;
  Floats hidden_states_;
  double attention_seconds_ = 0;
  std::vector<Scratch<float>> buffers_;
  Scratch<float> row_scratch_, expert_rows_;
  Scratch<char> prepared_;
  std::vector<Sampler> samplers_;
};

// The methods that take only numbers and lists of them, for the two callers to bind alike.
#define QSPEC_PLAIN_METHODS(X)                                                                 \
  X(define_linear) X(define_cache) X(define_rope) X(define_state) X(add_embed) X(add_linear)   \
  X(add_experts) X(add_store_kv) X(add_attend) X(add_delta_net) X(add_norm) X(add_gate)        \
  X(add_scale) X(add_soft_cap) X(add_gather) X(add_scatter) X(add_boost) X(add_pick)           \
  X(define_indexer) X(add_scale_by_position) X(add_norm_streams) X(add_mix_streams)            \
  X(add_spread_over_streams) X(add_match_streams)                                              \
  X(add_hidden_states_in) X(add_hidden_states_out) X(add_short_conv) X(add_output_head) X(allocate_cache)

double seconds_now();
// Bytes a second that `threads` threads read from memory.
double read_bandwidth(const std::string& isa, int threads, size_t bytes);

}  // namespace qspec
