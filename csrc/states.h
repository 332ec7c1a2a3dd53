#pragma once
#include <vector>

#include "memory.h"
#include "pool.h"
#include "segment.h"

namespace qspec {

DeltaLayout delta_layout(int key_heads, int value_heads, int key_dim, int value_dim, int taps,
                         int lanes);

// The slots that hold the recurrent layers' states, and the op that advances them.
class States {
 public:
  // After its delta nets' states, a slot has a ring of so many floats for each short convolution.
  States(const Kernels& kernels, Pool& pool, const std::vector<DeltaLayout>& layouts,
         const std::vector<size_t>& ring_sizes, int slots);

  float* ring(int slot, int index) const;

  // Refuses segments that their slots cannot serve, before any slot is changed.
  void check(const std::vector<Segment>& segments) const;
  // `common` has the layer's weights, and the first row of each buffer.
  void run(const std::vector<Part>& parts, int layer, const DeltaJob& common);
  // Notes where a pass has left each slot.
  void finish(const std::vector<Segment>& segments);

  // A saved state is all of its slot's bytes, and the position at which it was saved.
  std::span<char> slot_bytes(int slot) const;
  void mark_saved(int slot, int position) { progress_[slot] = {position, position}; }

 private:
  // The state has taken in the positions before `folded`, and holds updates up to `end`.
  struct Progress {
    int folded = 0, end = 0;
  };
  Progress before(const Segment& segment) const;
  int committed(const Segment& segment) const;
  float* memory(int slot, int layer, int key_head) const;

  const Kernels& kernels_;
  Pool& pool_;
  std::vector<DeltaLayout> layouts_;
  std::vector<size_t> offsets_, ring_offsets_;
  size_t slot_size_ = 0;
  std::vector<Progress> progress_;
  std::unique_ptr<Region> region_;
  Scratch<float> scratch_;
};

}  // namespace qspec
