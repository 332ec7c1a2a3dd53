// The ops that look at other positions: attention over a cache, and the recurrent delta net.
#include "../model.h"
#include "../require.h"

namespace qspec {
namespace {

constexpr int kMaxHeads = 4096;
constexpr float kLog2e = 1.44269504f;

const float* or_null(const Floats& values) { return values.empty() ? nullptr : values.data(); }

// From [channel][tap] to [key head][tap][that head's padded channels].
Floats arrange_taps(const DeltaLayout& at, const Floats& taps) {
  Floats arranged(size_t(at.key_heads) * at.taps * at.channels);
  const float* next = taps.data();
  const auto place = [&](int key_head, int first, int count) {
    for (int channel = first; channel < first + count; channel++)
      for (int tap = 0; tap < at.taps; tap++)
        arranged[(size_t(key_head) * at.taps + tap) * at.channels + channel] = *next++;
  };
  for (const int first : {0, at.padded_keys})
    for (int head = 0; head < at.key_heads; head++) place(head, first, at.key_dim);
  for (int head = 0; head < at.key_heads * at.group; head++)
    place(head / at.group, 2 * at.padded_keys + head % at.group * at.padded_values, at.value_dim);
  return arranged;
}

}  // namespace

int Model::define_cache(int kv_heads, int dim, int window, int bits, Floats shift, Floats sizes) {
  require(!cache_ && kv_heads > 0 && kv_heads <= kMaxHeads && window >= 0 && window <= kMaxPosition,
          "bad cache shape");
  require(dim > 0 && dim <= kMaxHeadDim, "heads wider than 512 are not supported");
  require((bits == 8 || bits == 16) && shift.size() == (bits == 8 ? size_t(kv_heads) * dim : 0) &&
              sizes.size() == shift.size(),
          "a cache has 16 bits, or 8 and a balance for each channel of its keys");
  cache_shapes_.push_back({kv_heads, dim, window, bits, std::move(shift), std::move(sizes)});
  return int(cache_shapes_.size()) - 1;
}

int Model::define_rope(Floats frequencies, float scale) {
  ropes_.push_back({std::move(frequencies), scale, {}, false});
  return int(ropes_.size()) - 1;
}

int Model::define_state(int key_heads, int value_heads, int key_dim, int value_dim, int taps) {
  require(!cache_, "states are defined before the cache is made");
  state_layouts_.push_back(
      delta_layout(key_heads, value_heads, key_dim, value_dim, taps, kernels_.lanes));
  return int(state_layouts_.size()) - 1;
}

Heads Model::heads_of(int cache, int count) const {
  require(cache >= 0 && cache < int(cache_shapes_.size()), "no such cache");
  const CacheShape& shape = cache_shapes_[cache];
  require(count >= 0 && count <= kMaxHeads && count % shape.kv_heads == 0,
          "the KV heads must divide the heads");
  return {count, shape.kv_heads, shape.dim, padded_dim(shape.dim)};
}

void Model::Rope::rotation_at(int position, float* rotation) const {
  const size_t half = frequencies.size();
  for (size_t i = 0; i < half; i++) {
    const auto [sine, cosine] = sine_and_cosine_of(float(position) * frequencies[i]);
    rotation[i] = float(cosine) * scale;
    rotation[half + i] = float(sine) * scale;
  }
}

const float* Model::rotations(Rope& rope) {
  const size_t width = 2 * rope.frequencies.size();
  float* rotation = rope.rotations.reserve(width * rows_ + 1);
  if (rope.current) return rotation;
  for (const Part& part : parts_)
    for (int position = part.start(); position < part.segment->end(); position++, rotation += width)
      rope.rotation_at(position, rotation);
  rope.current = true;
  return rope.rotations.data();
}

void Model::add_store_kv(int cache, int source, int count, int rope, Floats query_norm,
                         Floats key_norm, bool value_norm, bool queries_only) {
  const Heads heads = heads_of(cache, count);
  require_width(source, (count + (queries_only ? 0 : 2 * heads.kv_count)) * heads.dim);
  require(rope >= 0 && rope < int(ropes_.size()), "no such rotation");
  const int rotary_dim = 2 * int(ropes_[rope].frequencies.size());
  require(rotary_dim <= heads.dim, "too many rotary frequencies");
  for (const Floats* norm : {&query_norm, &key_norm})
    require(norm->empty() || norm->size() == size_t(heads.dim), "a head norm has the wrong size");
  ops_.push_back([=, this] {
    const StoreJob job{heads, rotary_dim, or_null(query_norm), or_null(key_norm),
                       eps_,  value_norm, queries_only};
    cache_->store(parts_, cache, job, rows_of(source), rotations(ropes_[rope]));
  });
}

void Model::add_attend(int cache, int source, int target, int count, float divisor, int first,
                       bool causal, Floats sinks, int indexer) {
  AttendJob common{};
  common.heads = heads_of(cache, count);
  common.factor = kLog2e / divisor;
  common.first_position = first;
  for (const int buffer : {source, target}) require_width(buffer, count * common.heads.dim);
  require(count > 0 && source != target && first >= 0 && first < kPageTokens && divisor > 0,
          "bad attention op");
  require(indexer < 0 || (indexer < int(indexings_.size()) && causal && sinks.empty() && !picked_ &&
                          !cache_shapes_[cache].window && count <= kJobQueries * common.heads.kv_count),
          "an indexer needs every row, and plain causal attention with at most 96 heads to a KV head");
  require(sinks.empty() || int(sinks.size()) == count, "each head needs its sink");
  ops_.push_back([=, this]() mutable {
    common.sinks = or_null(sinks);
    const double start = seconds_now();
    if (indexer >= 0) attend_indexed(indexer, cache, common, rows_of(source), rows_of(target));
    else cache_->attend(parts_, cache, common, causal, rows_of(source), rows_of(target));
    attention_seconds_ += seconds_now() - start;
  });
}

void Model::add_delta_net(int state, int source, int rates, int target, Floats taps,
                          Floats decay_rates, Floats decay_biases, Floats norm, int gate) {
  require(state >= 0 && state < int(state_layouts_.size()) && !picked_ && source != target &&
              rates != target,
          "a delta net needs a state and every row");
  const DeltaLayout layout = state_layouts_[state];
  const int heads = layout.key_heads * layout.group, values = heads * layout.value_dim;
  const int channels = 2 * layout.key_heads * layout.key_dim + values;
  require_width(source, channels + values);
  require_width(rates, 2 * heads);
  require_width(target, values);
  require(taps.size() == size_t(channels) * layout.taps && int(decay_rates.size()) == heads &&
              int(decay_biases.size()) == heads && int(norm.size()) == layout.value_dim,
          "a delta net's vectors do not match its state");
  ops_.push_back([=, this, taps = arrange_taps(layout, taps)] {
    DeltaJob job{};
    job.layout = layout;
    job.taps = taps.data();
    job.decay_rates = decay_rates.data();
    job.decay_biases = decay_biases.data();
    job.norm = norm.data();
    job.eps = eps_;
    job.gate = Activation(gate);
    job.source = rows_of(source), job.rates = rows_of(rates), job.target = rows_of(target);
    states_->run(parts_, state, job);
  });
}

}  // namespace qspec
