#include "states.h"

#include "require.h"

namespace qspec {

DeltaLayout delta_layout(int key_heads, int value_heads, int key_dim, int value_dim, int taps,
                         int lanes) {
  for (const int size : {key_heads, value_heads, key_dim, value_dim, taps})
    require(size > 0 && size <= 1024, "the sizes of a state must be between 1 and 1024");
  require(value_heads % key_heads == 0, "the key heads must divide the value heads");
  DeltaLayout at{};
  at.key_heads = key_heads;
  at.group = value_heads / key_heads;
  at.key_dim = key_dim;
  at.value_dim = value_dim;
  at.taps = taps;
  at.padded_keys = int(round_up(key_dim, 16));
  at.padded_values = int(round_up(value_dim, kDeltaVectors * lanes));
  at.channels = 2 * at.padded_keys + at.group * at.padded_values;
  at.ring_rows = kUncommittedRows + taps;
  at.state_size = size_t(key_dim) * at.padded_values;
  at.update_size = at.padded_keys + at.padded_values + 16;
  at.ring_at = at.group * at.state_size;
  at.updates_at = at.ring_at + size_t(at.ring_rows) * at.channels;
  at.size = at.updates_at + at.group * kUncommittedRows * at.update_size;
  at.scratch_size =
      at.ring_at + kDeltaRows * at.padded_values + size_t(kDeltaRows + taps) * at.channels;
  return at;
}

States::States(const Kernels& kernels, Pool& pool, const std::vector<DeltaLayout>& layouts,
               const std::vector<size_t>& ring_sizes, int slots)
    : kernels_(kernels), pool_(pool), layouts_(layouts), progress_(slots) {
  for (const DeltaLayout& layout : layouts) {
    offsets_.push_back(slot_size_);
    slot_size_ += layout.key_heads * layout.size;
  }
  for (const size_t size : ring_sizes) {
    ring_offsets_.push_back(slot_size_);
    slot_size_ += size;
  }
  // The extra slot is only ever fetched ahead into.
  region_ = std::make_unique<Region>((slots + 1) * slot_size_ * sizeof(float));
}

float* States::memory(int slot, int layer, int key_head) const {
  return reinterpret_cast<float*>(region_->data()) + slot * slot_size_ + offsets_[layer] +
         key_head * layouts_[layer].size;
}

float* States::ring(int slot, int index) const {
  return reinterpret_cast<float*>(region_->data()) + slot * slot_size_ + ring_offsets_[index];
}

States::Progress States::before(const Segment& segment) const {
  if (segment.start == 0) return {};
  return progress_[segment.restore >= 0 ? segment.restore : segment.state];
}

int States::committed(const Segment& segment) const {
  return segment.committed < 0 ? segment.end() : std::max(segment.committed, before(segment).folded);
}

void States::check(const std::vector<Segment>& segments) const {
  const int slots = int(progress_.size());
  std::vector<bool> written(slots);
  const auto claim = [&](int slot) {
    require(slot >= 0 && slot < slots && !written[slot], "a state's slot is shared or out of range");
    written[slot] = true;
  };
  for (const Segment& segment : segments) {
    claim(segment.state);
    for (const auto& [position, slot] : segment.saves) claim(slot);
  }
  for (const Segment& segment : segments) {
    require(segment.restore < 0 || (segment.restore < slots && !written[segment.restore]),
            "a state is restored from a slot that is written or out of range");
    const Progress progress = before(segment);
    require(progress.folded <= segment.start && segment.start <= progress.end,
            "a segment must start where its state is, or at one of its uncommitted rows");
    const int uncommitted = segment.end() - committed(segment);
    require(uncommitted >= 0 && uncommitted <= kUncommittedRows, "a segment has too many uncommitted rows");
    int least = segment.start;
    for (const auto& [position, slot] : segment.saves) {
      require(least <= position && position <= committed(segment), "states are saved at committed rows");
      least = position;
    }
  }
}

void States::run(const std::vector<Part>& parts, int layer, const DeltaJob& common) {
  const DeltaLayout& layout = layouts_[layer];
  float* scratch = scratch_.reserve(layout.scratch_size * pool_.size());
  pool_.for_each(int(parts.size()) * layout.key_heads, [&](int item, int thread) {
    const Part& part = parts[item / layout.key_heads];
    const Segment& segment = *part.segment;
    DeltaJob job = common;
    job.key_head = item % layout.key_heads;
    job.taps += size_t(job.key_head) * layout.taps * layout.channels;
    job.memory = memory(segment.state, layer, job.key_head);
    job.scratch = scratch + layout.scratch_size * thread;
    job.folded = before(segment).folded;
    job.start = segment.start;
    if (segment.start == 0)
      std::fill_n(job.memory, layout.ring_at, 0.0f);
    else if (segment.restore >= 0)
      std::copy_n(memory(segment.restore, layer, job.key_head), layout.updates_at, job.memory);
    const auto run_to = [&](int end) {
      const size_t row = part.first_row + job.start - segment.start;
      job.source = common.source.from(row), job.rates = common.rates.from(row);
      job.target = common.target.from(row);
      job.committed = std::min(committed(segment), job.end = end);
      kernels_.delta(job);
      job.folded = job.start = end;
    };
    for (const auto& [position, slot] : segment.saves) {
      run_to(position);
      std::copy_n(job.memory, layout.updates_at, memory(slot, layer, job.key_head));
    }
    run_to(segment.end());
  });
}

std::span<char> States::slot_bytes(int slot) const {
  require(slot >= 0 && slot < int(progress_.size()), "a state's slot is out of range");
  const size_t size = slot_size_ * sizeof(float);
  return {region_->data() + slot * size, size};
}

void States::finish(const std::vector<Segment>& segments) {
  for (const Segment& segment : segments) {
    progress_[segment.state] = {committed(segment), segment.end()};
    for (const auto& [position, slot] : segment.saves) mark_saved(slot, position);
  }
}

}  // namespace qspec
