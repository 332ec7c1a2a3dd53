#pragma once
#include <span>
#include <vector>

#include "jobs.h"
#include "memory.h"
#include "pool.h"

namespace qspec {

using Bytes = std::span<const char>;

// A run as the checkpoint stores it: row-major codes, and scales and offsets by [output][group].
struct StoredRun {
  Code code;
  int columns, group;
  bool wide_scales;
  Bytes codes, scales, offsets;
};

// One matrix, repacked for the vector width of one instruction set.
class Weights {
 public:
  // A gated matrix is a gate above an up projection; each tile then holds a vector of both.
  // Each thread's tiles go to its own arena, so that it reads one unbroken stream in a pass.
  // With one arena the matrix stays in one piece, which suits an expert that one thread reads.
  Weights(const std::vector<StoredRun>& runs, int outputs, bool gated, int lanes,
          std::span<Arena> arenas, Pool& pool);
  Weights(const Weights&) = delete;

  const Packed& packed() const { return packed_; }
  bool gated() const { return gated_; }
  // The matrix row that a lane of a tile holds, or -1 for padding.
  int row_at(int tile, int lane) const;
  void dequantize_row(int row, float* out) const;

 private:
  void pack(const StoredRun& stored, int tile, char* to) const;

  std::vector<Run> runs_;
  std::vector<char*> tiles_;
  Packed packed_{};
  bool gated_;
  int lanes_;
};

}  // namespace qspec
