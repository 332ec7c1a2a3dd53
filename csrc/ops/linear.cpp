// Weights, and the ops that read them: embeddings and linear layers.
#include <bit>
#include <limits>
#include <utility>

#include "../model.h"
#include "../require.h"

namespace qspec {
namespace {

// Prepared rows are reread for every tile, so a batch of them should stay in the L2 cache.
constexpr size_t kPreparedBytes = 400 << 10;
// Few processors give a core more L3 cache than this.
constexpr size_t kCachedModelBytes = 64 << 20;

// The weights push all else out of the caches once a pass, so even small tables come from memory.
constexpr int kLineBytes = 64, kAddressesALine = kLineBytes / sizeof(char*);

template <class T>
void fetch_all(const T* values, size_t count) {
  const auto first = uintptr_t(values), end = uintptr_t(values + count);
  for (uintptr_t at = first & -kLineBytes; at < end; at += kLineBytes)
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
}

void fetch_addresses(const Packed& packed, int tile) {
  tile = std::min(tile, packed.tiles - 1);
  __builtin_prefetch(packed.tile_data + tile);
  __builtin_prefetch(packed.second_data + tile);
}

}  // namespace

int Model::define_weights(const std::vector<StoredRun>& runs, int outputs, bool gated, bool whole) {
  const std::span<Planes> arenas = whole ? std::span(&whole_arena_, 1) : std::span(arenas_);
  weights_.push_back(std::make_shared<Weights>(runs, outputs, gated, kernels_, arenas, *pool_));
  const Packed& packed = weights_.back()->packed();
  weight_bytes_ += packed.tiles * (packed.tile_bytes + packed.second_bytes);
  second_plane_bytes_ += packed.tiles * packed.second_bytes;
  return int(weights_.size()) - 1;
}

int Model::borrow_weights(const Model& other, int weights) {
  require(&other.kernels_ == &kernels_, "weights are packed for one instruction set");
  other.weights_at(weights);
  weights_.push_back(other.weights_[weights]);
  return int(weights_.size()) - 1;
}

const Weights& Model::weights_at(int index) const {
  require(index >= 0 && index < int(weights_.size()), "no such weights");
  return *weights_[index];
}

const Model::Linear& Model::linear_at(int index) const {
  require(index >= 0 && index < int(linears_.size()), "no such linear op");
  return linears_[index];
}

void Model::add_embed(int index, int target, int first_token, bool hints) {
  const Weights& weights = weights_at(index);
  require(!weights.gated() && first_token >= 0 && !picked_, "an embedding needs every row's token");
  require_width(target, weights.packed().inputs);
  ops_.push_back([this, &weights, target, first_token, hints] {
    const Rows out = rows_of(target);
    pool_->for_each(rows_, [&](int row, int) {
      if (hints && hints_[row] == kNoHint) std::fill_n(out[row], weights.packed().inputs, 0.0f);
      const int token = (hints ? hints_ : tokens_)[row] - first_token;
      if (token >= 0 && token < weights.packed().outputs) weights.dequantize_row(token, out[row]);
    });
  });
}

int Model::define_linear(int index, int source, int target, int column, int epilogue, int activation,
                         bool normed, int hadamard, Integers permutation, Floats gain, Floats bias) {
  const Weights& weights = weights_at(index);
  const Packed& packed = weights.packed();
  const size_t inputs = packed.inputs;
  const Epilogue kind{epilogue};
  require(weights.gated() ? kind == Epilogue::kGated
                          : kind == Epilogue::kStore || kind == Epilogue::kAdd || kind == Epilogue::kGate,
          "the epilogue does not suit the weights");
  require(source != target && column >= 0 && column <= kMaxWidth, "bad linear target");
  require_width(source, packed.inputs);
  require_width(target, column + packed.outputs / (weights.gated() ? 2 : 1));
  require(gain.size() == inputs && (permutation.empty() || permutation.size() == inputs) &&
              (bias.empty() || bias.size() == size_t(packed.outputs)),
          "a linear op's vectors do not match its weights");
  for (const int32_t from : permutation)
    require(from >= 0 && from < packed.inputs, "a permutation points outside the row");
  require(hadamard == 0 ||
              (hadamard >= kUnit && std::has_single_bit(unsigned(hadamard)) && inputs % hadamard == 0),
          "a Hadamard block must be a power of two, 32 or more, that divides the width");
  const int width = 2 * kernels_.lanes;
  Floats tiled(bias.empty() ? 0 : size_t(packed.tiles) * width);
  for (int i = 0; i < int(tiled.size()); i++)
    if (const int row = weights.row_at(i / width, i % width); row >= 0) tiled[i] = bias[row];
  linears_.push_back({&weights, source, target, column, kind, Activation(activation),
                      normed ? eps_ : -1.0f, hadamard, std::move(permutation), std::move(gain),
                      std::move(tiled)});
  return int(linears_.size()) - 1;
}

void Model::add_linear(int index) {
  ops_.push_back([this, &linear = linear_at(index)] { run_linear(linear, bits_, first_plane_); });
  link_linear(index);
}

void Model::link_linear(int index) {
  // The first layer follows the last, in the next pass.
  Linear& added = linears_[index];
  const Coming coming{&added, added.weights, added.weights->packed(), added.gain, added.permutation};
  added.next = last_linear_ ? std::exchange(last_linear_->next, coming) : coming;
  last_linear_ = &added;
}

LinearJob Model::job_of(const Linear& linear, int bits, bool first_plane) const {
  LinearJob job{};
  job.weights = first_plane ? linear.weights->first_plane() : linear.weights->packed();
  job.bits = bits;
  job.from_memory = weight_bytes_ > kCachedModelBytes;
  job.permutation = linear.permutation.empty() ? nullptr : linear.permutation.data();
  job.gain = linear.gain.data();
  job.eps = linear.eps;
  job.hadamard = linear.hadamard;
  job.bias = linear.bias.empty() ? nullptr : linear.bias.data();
  job.epilogue = linear.epilogue;
  job.activation = linear.activation;
  return job;
}

// If every segment that wants logits has a shortlist, leaves the tiles of them all in `tiles_`.
bool Model::choose_tiles(const Packed& head) {
  for (const Part& part : parts_)
    if (part.rows && part.segment->shortlist.empty()) return false;
  const int per_block = kShortlistBlock / (2 * kernels_.lanes);
  std::vector<bool> listed(head.tiles / per_block + 1);
  for (const Part& part : parts_)
    for (const int32_t block : part.segment->shortlist)
      if (block < int(listed.size())) listed[block] = true;
  tiles_.clear();
  for (int tile = 0; tile < head.tiles; tile++)
    if (listed[tile / per_block]) tiles_.push_back(tile);
  return true;
}

void Model::run_linear(const Linear& linear, int bits, bool first_plane) {
  LinearJob job = job_of(linear, bits, first_plane);
  const Packed& packed = job.weights;
  const Rows source = rows_of(linear.source), target = rows_of(linear.target);
  float* scratch = row_scratch_.reserve(size_t(packed.inputs) * pool_->size());
  const bool shortlisted = linear.target == kLogits && rows_ && choose_tiles(packed);
  if (shortlisted)
    for_rows([&](int row) {
      std::fill_n(target[row], vocab(), -std::numeric_limits<float>::infinity());
    });

  const int tile_rows = kernels_.linear.tile_rows, groups = (rows_ + tile_rows - 1) / tile_rows;
  const int fitting = int(kPreparedBytes / (packed.row_bytes * tile_rows)) * (bits < 16 ? 2 : 1);
  const int most = std::max(fitting, 3), batches = (groups + most - 1) / most;
  for (int batch = 0; batch < batches; batch++) {
    const int first_group = batch * groups / batches;
    job.row_groups = (batch + 1) * groups / batches - first_group;
    const int first = first_group * rows_ / groups;
    job.rows = (first_group + job.row_groups) * rows_ / groups - first;
    job.source = source.from(first);
    job.target = target.from(first, linear.column);
    job.prepared = prepared_.reserve(job.rows * packed.row_bytes);
    // The bodies hold copies, which reach a worker all at once. References would reach it one by one.
    pool_->for_each(job.rows, [job, scratch, prepare = kernels_.linear.prepare](int row, int thread) {
      prepare(job, row, scratch + size_t(job.weights.inputs) * thread);
    });
    const Coming next = batch + 1 < batches ? Coming{} : linear.next;
    const auto multiply_tile = [job, next, multiply = kernels_.linear.multiply, pool = pool_.get(),
                                chosen = shortlisted ? tiles_.data() : nullptr](int item, int thread) {
      const int tile = chosen ? chosen[item] : item;
      fetch_addresses(job.weights, tile + kAddressesALine);
      if (!next.linear) return multiply(job, tile);
      const int next_tile = pool->first_item(next.packed.tiles, thread);
      fetch_addresses(next.packed, next_tile);
      multiply(job, tile);
      pool->read_next(thread, next.packed.tile_data[next_tile]);
      // All threads wait while a lone row is prepared, so what that reads is fetched during this loop.
      if (item == 0) {
        fetch_all(next.linear, 1), fetch_all(next.weights, 1);
        fetch_all(next.packed.runs, next.packed.run_count);
        fetch_all(next.gain.data(), next.gain.size());
        fetch_all(next.permutation.data(), next.permutation.size());
      }
    };
    pool_->for_each(shortlisted ? int(tiles_.size()) : packed.tiles, multiply_tile);
  }
}

}  // namespace qspec
