#pragma once
#include <array>
#include <span>
#include <string>
#include <vector>

#include "jobs.h"
#include "memory.h"
#include "pool.h"

namespace qspec {

using Bytes = std::span<const char>;
using Planes = std::array<Arena, 2>;

constexpr int kMaxTileWidth = 32;
struct BlockLayout;

// A run as matrix.py has it, with every array row-major. One with a `layout` is as blocks.py has it:
// `codes` then holds whole blocks, and the arrays from `scales` to `second` are empty.
struct StoredRun {
  std::string type;
  int columns, group, scale_bytes;
  bool from_zero;
  Bytes codes, scales, zero_points, steps, zero_point_steps, second, levels, layout, codebook;
};

// One matrix, repacked for the vector width of one instruction set.
class Weights {
 public:
  // A gated matrix is a gate above an up projection; each tile then holds a vector of both.
  // Each thread's tiles go to its own arenas, so that it reads unbroken streams in a pass.
  // With one pair of them the matrix stays contiguous, which suits an expert that one thread reads.
  Weights(const std::vector<StoredRun>& runs, int outputs, bool gated, const Kernels& kernels,
          std::span<Planes> arenas, Pool& pool);
  Weights(const Weights&) = delete;

  const Packed& packed() const { return packed_; }
  // The same bytes, with any second plane left out.
  Packed first_plane() const;
  bool gated() const { return gated_; }
  // The matrix row that a lane of a tile holds, or -1 for padding.
  int row_at(int tile, int lane) const;
  void dequantize_row(int row, float* out) const;

 private:
  Run describe(const StoredRun& stored, int type, bool zero_points, bool steps) const;
  void add_run(Run run, size_t lane_bytes, const Kernels& kernels);
  void add_compact_runs(const StoredRun& stored, const BlockLayout& layout, int type, const Kernels& kernels);
  void allocate(std::span<Planes> arenas, const Pool& pool);
  void pack_arrays(const std::vector<StoredRun>& runs, const Kernels& kernels, std::span<Planes> arenas,
                   Pool& pool);
  void pack_blocks(const StoredRun& stored, const Kernels& kernels, std::span<Planes> arenas, Pool& pool);
  void pack(const StoredRun& stored, const WeightType& type, int tile, char* first, char* second) const;

  std::vector<Run> runs_, first_plane_runs_;
  Scratch<uint16_t> codebook_;  // It is aligned, since the kernels load it as vectors.
  std::vector<char*> tiles_[2];
  Packed packed_{};
  bool gated_;
  int lanes_;
  decltype(Kernels::expand) expand_;
};

}  // namespace qspec
