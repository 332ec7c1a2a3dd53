#include "weights_blocks.h"

#include <algorithm>
#include <numeric>

#include "quads.h"
#include "require.h"

namespace qspec {
namespace {

constexpr int kNoBit = -1, kQuadBytes = sizeof(Quad), kMaxBlockBytes = 256;
constexpr char kUnsuited[] = "a block's layout does not suit its weight type";

// Which of its eight columns each nibble of a word holds.
constexpr int nibble_column(int nibble) { return nibble / 2 + nibble % 2 * 4; }

// Stores the low bytes of each word.
template <class Item, int Quads>
char* store_low(const Quad (&quads)[Quads], char* to) {
  uint32_t words[4 * Quads];
  Item items[4 * Quads];
  std::memcpy(words, quads, sizeof words);
  for (int i = 0; i < 4 * Quads; i++) items[i] = Item(words[i]);
  std::memcpy(to, items, sizeof items);
  return to + sizeof items;
}

void move_number(BitMoves& moves, const Field& field, int number, int first_bit, int bits, int place) {
  for (int bit = 0; bit < bits; bit++) moves.move(field, number, first_bit + bit, place + bit);
}

void add_number(BitMoves& moves, const Field& field, int number) {
  if (!field.count) return;
  moves.begin_item((field.bits + 7) / 8);
  move_number(moves, field, number, 0, field.bits, 0);
}

void add_nibbles(BitMoves& moves, const Field& codes, int first_column, int first_bit) {
  moves.begin_item(4);
  for (int nibble = 0; nibble < 8; nibble++)
    move_number(moves, codes, first_column + nibble_column(nibble), first_bit, 4, 4 * nibble);
}

void add_steps(BitMoves& moves, const Field& steps, const CompactType& type) {
  const int in_a_word = 32 / type.step_bits;
  for (int group = 0; group < steps.count; group++) {
    if (group % in_a_word == 0) moves.begin_item(4);
    // A codebook's steps are odd, so their lowest bit is left out.
    move_number(moves, steps, group, type.index_bits > 0, type.step_bits, group % in_a_word * type.step_bits);
  }
}

void add_signs(BitMoves& moves, const Field& signs) {
  for (int word = 0; word < signs.count; word++) {
    if (word % (signs.bits == 1 ? 32 : 4) == 0) moves.begin_item(4);
    if (signs.bits == 1) {
      moves.move(signs, word, 0, word);
      continue;
    }
    for (int nibble = 0; nibble < 8; nibble++) {
      const int column = nibble_column(nibble), place = 4 * nibble + word % 4;
      if (column < signs.bits) moves.move(signs, word, column, place);
      else
        for (int bit = 0; bit < signs.bits; bit++) moves.move(signs, word, bit, place);  // Their parity.
    }
  }
}

void add_indices(BitMoves& moves, const Field& indices) {
  for (int first = 0; first < indices.count; first += kSharedIndices) {
    for (int bit = 8; bit < indices.bits; bit++) {
      moves.begin_item(4);
      for (int i = 0; i < kSharedIndices; i++) moves.move(indices, first + i, bit, i / 2 + i % 2 * 16);
    }
    for (int i = 0; i < kSharedIndices; i++) {
      if (i % 4 == 0) moves.begin_item(4);
      move_number(moves, indices, first + i, 0, 8, i % 4 / 2 * 8 + i % 2 * 16);
    }
  }
}

}  // namespace

BlockLayout::BlockLayout(Bytes numbers) {
  const auto next = [&](int least, int most) {
    int32_t number;
    require(numbers.size() >= sizeof number, "a block's layout is cut short");
    std::memcpy(&number, numbers.data(), sizeof number);
    numbers = numbers.subspan(sizeof number);
    require(number >= least && number <= most, "a block's layout has a number out of range");
    return number;
  };
  columns = next(kUnit, kSteppedColumns), size = next(kQuadBytes, kMaxBlockBytes), scale_shift = next(0, 8);
  for (Field* field : {&codes, &signs, &scales, &zero_points, &steps, &zero_point_steps}) {
    field->count = next(0, columns), field->bits = next(field->count > 0, 16), field->flips = next(0, 0xffff);
    field->positions.resize(field->count * field->bits);
    for (int32_t& position : field->positions) position = next(kNoBit, 8 * size - 1);
  }
  require(columns == (steps.count ? kSteppedColumns : kUnit) && scales.count == 1 && scales.bits % 8 == 0 &&
              (!zero_points.count || (zero_points.count == 1 && zero_points.bits == scales.bits)) &&
              zero_point_steps.count == zero_points.count * steps.count && steps.bits <= 8 &&
              zero_point_steps.bits <= 8,
          "a block's scales do not match its size");
}

void BitMoves::begin_item(int bytes) { items_.push_back({bytes, 0, terms_.size(), terms_.size()}); }

void BitMoves::move(const Field& field, int number, int bit, int place) {
  if (bit >= field.bits) return;
  Item& item = items_.back();
  item.flips ^= uint32_t(field.flips >> bit & 1) << place;
  int position = field.positions[number * field.bits + bit];
  if (position == kNoBit) return;
  // The block is read a quad at a time, and the last quad is the one that ends where the block does.
  if (position / 8 >= size_ / kQuadBytes * kQuadBytes) position += 8 * (kQuadBytes - size_ % kQuadBytes);
  const int word = position / 32, shift = place - position % 32;
  auto term = std::find_if(terms_.begin() + item.first_term, terms_.end(),
                           [&](const Term& t) { return t.word == word && t.shift == shift; });
  if (term == terms_.end()) term = terms_.insert(term, {word, shift, 0}), item.end_term++;
  term->mask ^= 1u << place;
}

size_t BitMoves::lane_bytes() const {
  return std::accumulate(items_.begin(), items_.end(), 0, [](int sum, const Item& i) { return sum + i.bytes; });
}

template <int Quads>
void BitMoves::apply(const char* const* rows, int count, char* to) const {
  Quad words[kMaxBlockBytes / 4][Quads], used[Quads];
  const char* sources[4 * Quads];
  for (int lane = 0; lane < 4 * Quads; lane++) {
    sources[lane] = rows[lane] ? rows[lane] : rows[0];
    used[lane / 4][lane % 4] = rows[lane] ? ~0u : 0;
  }
  for (size_t block = 0; block < size_t(count); block++) {
    for (int byte = 0; byte < size_; byte += kQuadBytes) {
      const size_t at = block * size_ + std::min(byte, size_ - kQuadBytes);
      for (int q = 0; q < Quads; q++) {
        const char* const* four = sources + 4 * q;
        const Quad loaded[] = {load_quad(four[0] + at), load_quad(four[1] + at), load_quad(four[2] + at),
                               load_quad(four[3] + at)};
        store_transposed(loaded, reinterpret_cast<char*>(&words[byte / 4][q]), sizeof words[0]);
      }
    }
    for (const Item& item : items_) {
      Quad made[Quads];
      for (Quad& quad : made) quad = Quad{} + item.flips;
      for (const Term& term : std::span(terms_.data() + item.first_term, terms_.data() + item.end_term)) {
        const Quad* from = words[term.word];
        if (term.shift >= 0)
          for (int q = 0; q < Quads; q++) made[q] ^= from[q] << term.shift & term.mask;
        else
          for (int q = 0; q < Quads; q++) made[q] ^= from[q] >> -term.shift & term.mask;
      }
      for (int q = 0; q < Quads; q++) made[q] &= used[q];
      to = item.bytes == 4   ? store_low<uint32_t>(made, to)
           : item.bytes == 2 ? store_low<uint16_t>(made, to)
                             : store_low<uint8_t>(made, to);
    }
  }
}

void BitMoves::apply(const char* const* rows, int width, int count, char* to) const {
  if (width == 8) apply<2>(rows, count, to);
  else if (width == 16) apply<4>(rows, count, to);
  else apply<8>(rows, count, to);
}

BitMoves first_plane_moves(const BlockLayout& layout, const WeightType& type, int group) {
  const Field& codes = layout.codes;
  const int bits = type.lane_bits + type.high_bits + (type.plane_step ? 4 : 0);
  require(!is_float(type) && codes.count == layout.columns && codes.bits == bits &&
              std::max(layout.steps.count, 1) * group == layout.columns && !layout.signs.count &&
              !layout.scale_shift,
          kUnsuited);
  BitMoves moves(layout.size);
  add_number(moves, layout.scales, 0), add_number(moves, layout.zero_points, 0);
  for (int i = 0; i < layout.steps.count; i++)
    add_number(moves, layout.steps, i), add_number(moves, layout.zero_point_steps, i);
  for (int column = 0; column < layout.columns; column += 32 / type.lane_bits) {
    if (type.high_bits && column % group == 0) {
      moves.begin_item(4);
      for (int i = 0; i < group; i++)
        move_number(moves, codes, column + i, 4, type.high_bits, i % 4 * 8 + i / 4 * type.high_bits);
    }
    if (type.lane_bits == 4) {
      add_nibbles(moves, codes, column, type.plane_step ? 4 : 0);
      continue;
    }
    moves.begin_item(4);
    for (int i = 0; i < 4; i++) move_number(moves, codes, column + i, 0, 8, 8 * i);
  }
  return moves;
}

BitMoves second_plane_moves(const BlockLayout& layout) {
  BitMoves moves(layout.size);
  for (int column = 0; column < layout.columns; column += 8)
    add_nibbles(moves, layout.codes, column, 0);
  return moves;
}

BitMoves compact_moves(const BlockLayout& layout, const CompactType& type) {
  const Field &codes = layout.codes, &signs = layout.signs;
  require(codes.count * type.entry_columns == kSteppedColumns &&
              codes.bits == (type.index_bits ? type.index_bits : 2) && layout.scales.bits == 16 &&
              layout.steps.count * type.group == kSteppedColumns &&
              layout.zero_points.count == type.zero_points &&
              signs.count == (type.sign_columns ? kSteppedColumns / 8 : 0) &&
              (signs.bits == 1) == (type.sign_columns == 8),
          kUnsuited);
  BitMoves moves(layout.size);
  add_number(moves, layout.scales, 0), add_number(moves, layout.zero_points, 0);
  add_steps(moves, layout.steps, type), add_steps(moves, layout.zero_point_steps, type);
  add_signs(moves, signs);
  if (type.index_bits) add_indices(moves, codes);
  for (int column = 0; !type.index_bits && column < kSteppedColumns; column += 16) {
    moves.begin_item(4);
    for (int i = 0; i < 16; i++)
      move_number(moves, codes, column + i % 2 * 8 + nibble_column(i / 2), 0, 2, 2 * i);
  }
  return moves;
}

std::vector<uint16_t> packed_codebook(Bytes entries, const CompactType& type) {
  const int columns = type.entry_columns;
  std::vector<uint16_t> packed(type.index_bits ? 1 << type.index_bits : 0);
  require(entries.size() == packed.size() * columns, "a codebook does not suit its weight type");
  for (size_t entry = 0; entry < packed.size(); entry++)
    for (int i = 0; i < columns; i++) {
      const int column = columns == 8 ? nibble_column(i) : i / 2 + i % 2 * 2;
      const uint8_t code = entries[entry * columns + column];
      require(code < (columns == 8 ? 4 : 8), "a codebook has a code that is too large");
      packed[entry] |= code << (i % 4 * 4 + i / 4 * 2);
    }
  return packed;
}

}  // namespace qspec
