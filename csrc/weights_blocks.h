// Repacks the blocks of a GGUF file into tiles. Python describes where a block keeps each bit, so
// nothing here knows a file's types, and repacking only ever moves and inverts bits.
#pragma once
#include <vector>

#include "weights.h"

namespace qspec {

// Numbers that every block holds, as `Field` in core/blocks.py.
struct Field {
  int count = 0, bits = 0, flips = 0;
  std::vector<int32_t> positions;
};

struct BlockLayout {
  explicit BlockLayout(Bytes numbers);
  int columns, size, scale_shift;
  Field codes, signs, scales, zero_points, steps, zero_point_steps;
};

// What one lane of a tile gets from one block. Each item of it is some terms joined by exclusive
// or, and a term is a word of the block, shifted and masked.
class BitMoves {
 public:
  explicit BitMoves(int block_size) : size_(block_size) {}
  void begin_item(int bytes);
  // Adds a bit of one of the field's numbers to the item, at `place`. A bit that it lacks is zero.
  void move(const Field& field, int number, int bit, int place);
  size_t lane_bytes() const;
  // Reads `count` blocks from each of a tile's rows. Those of its padding are null, and stay zero.
  void apply(const char* const* rows, int width, int count, char* to) const;

 private:
  struct Term {
    int word, shift;  // A negative shift is to the right.
    uint32_t mask;
  };
  struct Item {
    int bytes;
    uint32_t flips;
    size_t first_term, end_term;
  };
  template <int Quads>
  void apply(const char* const* rows, int count, char* to) const;

  int size_;
  std::vector<Term> terms_;
  std::vector<Item> items_;
};

// These give the streams that jobs.h describes. They check that the layout suits the type.
BitMoves first_plane_moves(const BlockLayout& layout, const WeightType& type, int group);
BitMoves second_plane_moves(const BlockLayout& layout);
BitMoves compact_moves(const BlockLayout& layout, const CompactType& type);
// Gives each entry in the 16 bits that kernels/compact.h expects.
std::vector<uint16_t> packed_codebook(Bytes entries, const CompactType& type);

}  // namespace qspec
