#include "model.h"

#include <bit>
#include <chrono>
#include <cmath>

#include "dispatch.h"
#include "require.h"

namespace qspec {
namespace {

constexpr int kMaxRows = 1 << 16, kMaxPosition = 1 << 28, kMaxThreads = 1024;
// Prepared rows are reread for every tile, so a batch of them should stay in the L2 cache.
constexpr size_t kPreparedBytes = 400 << 10;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int checked_threads(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "threads must be between 1 and 1024");
  return threads;
}

}  // namespace

Model::Model(const std::string& isa, int threads, Shape shape)
    : kernels_(kernels_named(isa)),
      shape_(std::move(shape)),
      pool_(std::make_shared<Pool>(checked_threads(threads))) {
  const Shape& s = shape_;
  for (const int size : {s.layers, s.heads, s.kv_heads, s.head_dim})
    require(size > 0 && size <= 4096, "layers, heads and head size must be between 1 and 4096");
  require(s.head_dim <= kMaxHeadDim, "heads wider than 256 are not supported");
  require(s.heads % s.kv_heads == 0, "the KV heads must divide the heads");
  require(2 * s.frequencies.size() <= size_t(s.head_dim), "too many rotary frequencies");
  for (const int width : s.widths) require(width > 0 && width <= 1 << 22, "bad buffer width");
  require(!s.widths.empty() && s.widths.back() == s.vocab, "the last buffer must hold the logits");
  heads_ = {s.heads, s.kv_heads, s.head_dim, int(round_up(s.head_dim, 16))};
  arenas_.resize(threads);
  buffers_.resize(s.widths.size());
  for (int thread = 0; thread < threads; thread++) samplers_.emplace_back(kernels_, s.vocab);
}

Rows Model::rows_of(int buffer) const {
  // The odd line keeps the rows of a tile out of each other's cache sets.
  return {buffers_[buffer].data(), round_up(shape_.widths[buffer], 32) + 16};
}

void Model::require_width(int buffer, int width) const {
  require(buffer >= 0 && buffer < int(buffers_.size()) && width <= shape_.widths[buffer],
          "an op does not fit its buffer");
  require(picked_ || buffer + 1 < int(buffers_.size()), "logits are written only for picked rows");
}

void Model::require_attention(int layer, int source) const {
  require(layer >= 0 && layer < shape_.layers && !picked_, "attention needs a layer and every row");
  require_width(source, (heads_.count + 2 * heads_.kv_count) * heads_.dim);
}

const Weights& Model::weights_at(int index) const {
  require(index >= 0 && index < int(weights_.size()), "no such weights");
  return weights_[index];
}

int Model::add_weights(const std::vector<StoredRun>& runs, int outputs, bool gated) {
  const Packed& packed =
      weights_.emplace_back(runs, outputs, gated, kernels_.lanes, arenas_, *pool_).packed();
  weight_bytes_ += packed.tiles * packed.tile_bytes;
  return int(weights_.size()) - 1;
}

void Model::add_embed(int index, int target) {
  const Weights& weights = weights_at(index);
  require(!weights.gated() && weights.packed().outputs == shape_.vocab && !picked_,
          "an embedding needs one row for each token");
  require_width(target, weights.packed().inputs);
  ops_.push_back([this, &weights, target](Pass& pass) {
    const Rows out = rows_of(target);
    pool_->for_each(pass.rows, [&](int row, int) {
      weights.dequantize_row(tokens_[row], out.data + row * out.stride);
    });
  });
}

void Model::add_linear(LinearOp op) {
  const Weights& weights = weights_at(op.weights);
  const Packed& packed = weights.packed();
  const size_t inputs = packed.inputs;
  require(op.epilogue >= Epilogue::kStore && op.epilogue <= Epilogue::kGate &&
              weights.gated() == (op.epilogue == Epilogue::kSwiglu),
          "the epilogue does not suit the weights");
  require(op.source != op.target && op.column >= 0 && op.column <= 1 << 22, "bad linear target");
  require_width(op.source, packed.inputs);
  require_width(op.target, op.column + packed.outputs / (weights.gated() ? 2 : 1));
  require(op.gain.size() == inputs && (op.permutation.empty() || op.permutation.size() == inputs) &&
              (op.bias.empty() || op.bias.size() == size_t(packed.outputs)),
          "a linear op's vectors do not match its weights");
  for (const int32_t from : op.permutation)
    require(from >= 0 && from < packed.inputs, "a permutation points outside the row");
  require(op.hadamard == 0 || (op.hadamard >= kUnit && std::has_single_bit(unsigned(op.hadamard)) &&
                               inputs % op.hadamard == 0),
          "a Hadamard block must be a power of two, 32 or more, that divides the width");
  if (!op.bias.empty()) {
    const int width = 2 * kernels_.lanes;
    std::vector<float> tiled(size_t(packed.tiles) * width);
    for (int i = 0; i < int(tiled.size()); i++)
      if (const int row = weights.row_at(i / width, i % width); row >= 0) tiled[i] = op.bias[row];
    op.bias = std::move(tiled);
  }
  ops_.push_back([this, op = std::move(op)](Pass& pass) { run_linear(op, pass); });
}

void Model::run_linear(const LinearOp& op, const Pass& pass) {
  const Packed& packed = weights_[op.weights].packed();
  const Rows source = rows_of(op.source), target = rows_of(op.target);
  LinearJob job{};
  job.weights = packed;
  job.bits = pass.bits;
  job.permutation = op.permutation.empty() ? nullptr : op.permutation.data();
  job.gain = op.gain.data();
  job.eps = op.eps;
  job.hadamard = op.hadamard;
  job.bias = op.bias.empty() ? nullptr : op.bias.data();
  job.epilogue = op.epilogue;
  job.source_stride = source.stride;
  job.target_stride = target.stride;
  float* scratch = row_scratch_.reserve(size_t(packed.inputs) * pool_->size());

  const int tile_rows = kernels_.tile_rows, groups = (pass.rows + tile_rows - 1) / tile_rows;
  const int fitting = int(kPreparedBytes / (packed.row_bytes * tile_rows)) * (pass.bits < 16 ? 2 : 1);
  const int most = std::max(fitting, 3), batches = (groups + most - 1) / most;
  for (int batch = 0; batch < batches; batch++) {
    const int first_group = batch * groups / batches;
    job.row_groups = (batch + 1) * groups / batches - first_group;
    const int first = first_group * pass.rows / groups;
    job.rows = (first_group + job.row_groups) * pass.rows / groups - first;
    job.source = source.data + first * source.stride;
    job.target = target.data + first * target.stride + op.column;
    job.prepared = prepared_.reserve(job.rows * packed.row_bytes);
    pool_->for_each(job.rows, [&](int row, int thread) {
      kernels_.prepare(job, row, scratch + size_t(packed.inputs) * thread);
    });
    pool_->for_each(packed.tiles, [&](int tile, int) { kernels_.multiply(job, tile); });
  }
}

void Model::add_store_kv(int layer, int source, std::vector<float> query_norm,
                         std::vector<float> key_norm, float eps) {
  require_attention(layer, source);
  for (const auto* norm : {&query_norm, &key_norm})
    require(norm->empty() || norm->size() == size_t(heads_.dim), "a head norm has the wrong size");
  ops_.push_back([this, layer, source, query_norm, key_norm, eps](Pass& pass) {
    const StoreJob job{heads_, 2 * int(shape_.frequencies.size()),
                       query_norm.empty() ? nullptr : query_norm.data(),
                       key_norm.empty() ? nullptr : key_norm.data(), eps};
    cache_->store(pass.segments, layer, job, rows_of(source), rotations_.data());
  });
}

void Model::add_attend(int layer, int source, int target, int window) {
  require_attention(layer, source);
  require_width(target, heads_.count * heads_.dim);
  require(window >= 0 && window <= kMaxPosition && source != target, "bad attention op");
  ops_.push_back([this, layer, source, target, window](Pass& pass) {
    const double start = now();
    cache_->attend(pass.segments, layer, window, rows_of(source), rows_of(target));
    attention_seconds_ += now() - start;
  });
}

void Model::add_pick(std::vector<int> buffers) {
  require(!picked_, "rows are picked once");
  for (const int buffer : buffers) require_width(buffer, 0);
  picked_ = true;
  ops_.push_back([this, buffers](Pass& pass) {
    int end = 0;
    pass.rows = 0;
    for (const Segment& segment : pass.segments) {
      end += segment.rows();
      for (const int buffer : buffers) {
        const Rows rows = rows_of(buffer);
        std::memmove(rows.data + pass.rows * rows.stride,
                     rows.data + (end - segment.outputs) * rows.stride,
                     segment.outputs * rows.stride * sizeof(float));
      }
      pass.rows += segment.outputs;
    }
  });
}

void Model::share_threads(const Model& other) {
  require(!cache_ && other.pool_->size() == pool_->size(),
          "threads are shared before the cache is made, between models that have as many");
  pool_ = other.pool_;
}

void Model::allocate_cache(int pages) {
  require(pages > 0 && pages <= kMaxPosition / kPageTokens, "bad number of cache pages");
  cache_ = std::make_unique<Cache>(kernels_, *pool_, heads_, shape_.layers, pages);
}

std::span<uint16_t> Model::cache() const {
  require(bool(cache_), "the cache is not allocated");
  return cache_->halves();
}

void Model::check(const Segment& segment) const {
  require(!segment.tokens.empty() && segment.tokens.size() <= size_t(kMaxRows) &&
              segment.start >= 0 && segment.start <= kMaxPosition,
          "a segment needs tokens and a start");
  require(segment.outputs >= int(segment.targets.size()) && segment.outputs <= segment.rows(),
          "a segment's outputs must cover its targets and fit its rows");
  const auto check_token = [&](int32_t token) {
    require(token >= 0 && token < shape_.vocab, "a token id is outside the vocabulary");
  };
  for (const auto* list :
       {&segment.tokens, &segment.targets, &segment.history, &segment.sampling.banned})
    for (const int32_t token : *list) check_token(token);
  for (const auto& entry : segment.sampling.logit_bias) check_token(entry.first);
  require(segment.history.empty() || int(segment.history.size()) == segment.start + segment.rows(),
          "a history must end with the segment");
  const size_t chosen = segment.outputs - segment.targets.size();
  require(segment.masks.empty() || segment.masks.size() == chosen * ((shape_.vocab + 31) / 32),
          "masks must have one row of bits for each token to choose");
  require(segment.sampling.id_limit > 0, "the limit on ids must leave a token to choose");
  cache_->check(segment);
}

int Model::forward(const std::vector<Segment>& segments, int bits) {
  require(bits == 4 || bits == 8 || bits == 16, "activations have 4, 8 or 16 bits");
  require(cache_ && picked_ && !segments.empty(), "a pass needs a program, a cache and rows");
  tokens_.clear();
  positions_.clear();
  int outputs = 0;
  for (const Segment& segment : segments) {
    check(segment);
    tokens_.insert(tokens_.end(), segment.tokens.begin(), segment.tokens.end());
    for (int i = 0; i < segment.rows(); i++) positions_.push_back(segment.start + i);
    require(tokens_.size() <= size_t(kMaxRows), "a pass has too many rows");
    outputs += segment.outputs;
    std::fill(segment.scores.begin(), segment.scores.end(), 0.0f);
  }
  Pass pass{segments, bits, int(tokens_.size())};
  for (int buffer = 0; buffer < int(buffers_.size()); buffer++) {
    const int rows = buffer + 1 < int(buffers_.size()) ? pass.rows : std::max(outputs, 1);
    buffers_[buffer].reserve(rows * rows_of(buffer).stride);
  }

  const size_t half = shape_.frequencies.size();
  float* rotation = rotations_.reserve(2 * half * pass.rows + 1);
  for (int row = 0; row < pass.rows; row++, rotation += 2 * half)
    for (size_t i = 0; i < half; i++) {
      const float angle = float(positions_[row]) * shape_.frequencies[i];
      rotation[i] = std::cos(angle) * shape_.rotary_scale;
      rotation[half + i] = std::sin(angle) * shape_.rotary_scale;
    }

  attention_seconds_ = 0;
  for (const auto& op : ops_) op(pass);
  return outputs;
}

std::vector<Choice> Model::sample(const std::vector<Segment>& segments) {
  std::vector<Draw> draws;
  for (const Segment& segment : segments)
    for (int i = 0; i < segment.outputs; i++) {
      const int position = segment.start + segment.rows() - segment.outputs + i + 1;
      const int chosen = i - int(segment.targets.size());
      Draw draw{&segment.sampling, position, -1, segment.logprobs, {}, nullptr};
      if (chosen < 0) {
        draw.target = segment.targets[i];
        draw.logprobs = segment.prompt_logprobs;
      } else if (!segment.masks.empty()) {
        draw.mask = segment.masks.data() + size_t(chosen) * ((shape_.vocab + 31) / 32);
      }
      if (!segment.history.empty()) draw.history = std::span(segment.history).first(position);
      draws.push_back(draw);
    }
  std::vector<Choice> choices(draws.size());
  const Rows rows = logits();
  pool_->for_each(int(draws.size()), [&](int row, int thread) {
    choices[row] = samplers_[thread].choose(rows.data + row * rows.stride, draws[row]);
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
    const double start = now();
    pool.for_each(chunks, [&](int i, int) { kernels.read(region.data() + i * kChunk, kChunk); });
    times.push_back(now() - start);
  }
  std::sort(times.begin(), times.end());
  return double(chunks * kChunk) / times[2];
}

}  // namespace qspec
