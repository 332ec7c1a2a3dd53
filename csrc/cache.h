#pragma once
#include <span>
#include <vector>

#include "memory.h"
#include "pool.h"
#include "segment.h"

namespace qspec {

struct CacheShape {
  int kv_heads, dim, window, bits;
  std::vector<float> shift, sizes;
};

// What an indexer lets one row see: the pages, of which its own is the last, and their tokens.
struct ChosenTokens {
  const Segment* segment;
  int row, position;
  std::vector<int32_t> pages{};
  std::vector<uint16_t> visible{};
};

// The KV pool, and the two ops that touch it. Caches that have a window have pages of their own,
// since those are freed sooner.
class Cache {
 public:
  Cache(const Kernels& kernels, Pool& pool, const std::vector<CacheShape>& shapes, int pages,
        int window_pages);

  void check(const Segment& segment) const;
  // `rotations` holds each row's cosines, then its sines.
  void store(const std::vector<Part>& parts, int cache, const StoreJob& job, Rows qkv,
             const float* rotations);
  // `common` has the heads, the factor, the first position and the sinks of all heads.
  void attend(const std::vector<Part>& parts, int cache, const AttendJob& common, bool causal,
              Rows qkv, Rows target);
  void attend_chosen(const std::vector<ChosenTokens>& choices, int cache, const AttendJob& common,
                     Rows qkv, Rows target);
  HeadCache head(int cache, int kv_head) const;
  // The pages before the segment's tail that this head reads.
  std::span<const int32_t> listed(const Segment& segment, int cache, int kv_head) const;

  // [slab][cache][KV head][keys, values][page]. A head's pages lie together for
  // speed, yet a short context touches only the first slabs, so memory is taken as it is needed.
  // All the scales follow, as [slab][cache][KV head][page], so that codes keep to memory pages.
  std::span<char> memory() const { return {region_->data(), code_bytes_ + scale_bytes_}; }
  // Appends where a page's codes and scales lie, in the caches with a window or in those without.
  void list_page(bool windowed, int page, std::vector<std::span<char>>& ranges) const;

 private:
  // The caches with a window, or those without.
  struct Kind {
    int pages;
    size_t slab_stride = 0, scale_stride = 0;
    size_t slabs() const { return round_up(pages, kSlabPages) / kSlabPages; }
  };
  const std::vector<int32_t>& pages_of(const Segment& segment, bool windowed) const;
  void run_jobs();

  const Kernels& kernels_;
  Pool& pool_;
  std::vector<CacheShape> shapes_;
  std::vector<std::pair<size_t, size_t>> offsets_;  // Where each cache's codes and scales start in a slab.
  size_t code_bytes_ = 0, scale_bytes_ = 0;
  Kind kinds_[2];
  int most_heads_ = 1, widest_window_ = 0;
  std::unique_ptr<Region> region_;
  struct Stretch {
    const Segment* segment;
    int row, first, count;
  };
  std::vector<Stretch> stretches_;
  std::vector<AttendJob> jobs_;
  std::vector<std::pair<int, int>> spans_;
  Scratch<float> partials_;
};

// Heads are padded to whole vectors of the widest instruction set.
constexpr int padded_dim(int dim) { return int(round_up(dim, 16)); }

}  // namespace qspec
