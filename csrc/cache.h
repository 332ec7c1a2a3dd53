#pragma once
#include <span>
#include <vector>

#include "memory.h"
#include "pool.h"
#include "segment.h"

namespace qspec {

// Rows of floats that ops hand to one another.
struct Rows {
  float* data;
  size_t stride;
};

// The KV pool, and the two ops that touch it.
class Cache {
 public:
  Cache(const Kernels& kernels, Pool& pool, Heads heads, int layers, int pages);

  void check(const Segment& segment) const;
  // `rotations` holds each row's cosines, then its sines.
  void store(const std::vector<Segment>& segments, int layer, const StoreJob& job, Rows qkv,
             const float* rotations);
  void attend(const std::vector<Segment>& segments, int layer, int window, Rows qkv, Rows target);

  // [slab][layer][KV head][keys, values][page][16 * padded_dim]. A head's pages lie together for
  // speed, yet a short context touches only the first slabs, so memory is taken as it is needed.
  std::span<uint16_t> halves() const;

 private:
  HeadCache head(int layer, int kv_head) const;

  const Kernels& kernels_;
  Pool& pool_;
  Heads heads_;
  int layers_, pages_;
  size_t page_size_, slab_stride_;
  Region region_;
  struct Stretch {
    const Segment* segment;
    int row, first, count;
  };
  std::vector<Stretch> stretches_;
  std::vector<AttendJob> jobs_;
  std::vector<std::pair<int, int>> spans_;
  Scratch<float> partials_;
};

}  // namespace qspec
