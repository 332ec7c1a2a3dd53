#pragma once
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cache.h"
#include "weights.h"

namespace qspec {

struct Shape {
  int vocab, layers, heads, kv_heads, head_dim;
  std::vector<int> widths;  // Of each buffer. The last one holds the logits.
  std::vector<float> frequencies;
  float rotary_scale;
};

struct LinearOp {
  int weights, source, target, column;
  Epilogue epilogue;
  float eps;
  int hadamard;
  std::vector<int32_t> permutation;
  std::vector<float> gain, bias;
};

// Runs the op list of a program.Program: one call a pass. Not for two threads at once.
class Model {
 public:
  Model(const std::string& isa, int threads, Shape shape);

  int add_weights(const std::vector<StoredRun>& runs, int outputs, bool gated);
  void add_embed(int weights, int target);
  void add_linear(LinearOp op);
  void add_store_kv(int layer, int source, std::vector<float> query_norm,
                    std::vector<float> key_norm, float eps);
  void add_attend(int layer, int source, int target, int window);
  void add_pick(std::vector<int> buffers);
  // Runs on the other model's workers. Two sets would spin against each other between passes.
  void share_threads(const Model& other);
  void allocate_cache(int pages);

  // Leaves one row of logits for each of the segments' outputs, and returns how many there are.
  int forward(const std::vector<Segment>& segments, int bits);
  // One choice for each row that forward() left.
  std::vector<Choice> sample(const std::vector<Segment>& segments);

  Rows logits() const { return rows_of(int(buffers_.size()) - 1); }
  int vocab() const { return shape_.vocab; }
  std::span<uint16_t> cache() const;
  size_t weight_bytes() const { return weight_bytes_; }
  double attention_seconds() const { return attention_seconds_; }

 private:
  struct Pass {
    const std::vector<Segment>& segments;
    int bits, rows;
  };
  Rows rows_of(int buffer) const;
  void require_width(int buffer, int width) const;
  void require_attention(int layer, int source) const;
  const Weights& weights_at(int index) const;
  void check(const Segment& segment) const;
  void run_linear(const LinearOp& op, const Pass& pass);

  const Kernels& kernels_;
  Shape shape_;
  Heads heads_;
  std::shared_ptr<Pool> pool_;
  std::vector<Arena> arenas_;
  std::deque<Weights> weights_;
  std::vector<std::function<void(Pass&)>> ops_;
  std::unique_ptr<Cache> cache_;
  std::vector<Scratch<float>> buffers_;
  Scratch<float> rotations_, row_scratch_;
  Scratch<char> prepared_;
  std::vector<int32_t> tokens_, positions_;
  std::vector<Sampler> samplers_;
  bool picked_ = false;
  size_t weight_bytes_ = 0;
  double attention_seconds_ = 0;
};

// Bytes a second that `threads` threads read from memory.
double read_bandwidth(const std::string& isa, int threads, size_t bytes);

}  // namespace qspec
