#include "weights.h"

#include "require.h"

namespace qspec {
namespace {

constexpr int kMaxWidth = 1 << 22, kMaxTileWidth = 32;

void check(const StoredRun& run, const WeightType& type, size_t outputs) {
  const bool coded = !is_float(type), stepped = !run.steps.empty();
  const bool whole_units = run.group > 0 && run.group % kUnit == 0;
  require(!coded || (type.only_group ? run.group == type.only_group
                                     : whole_units || (type.half_groups && run.group == kUnit / 2)),
          "a group size must be a multiple of 32, or one that its weight type has");
  require(!coded || run.scale_bytes == 2 || run.scale_bytes == 4 ||
              (run.scale_bytes == 1 && type.levels && !stepped && run.zero_points.empty()),
          "scales must be floats, or the exponents of plain levels");
  require(!coded || run.columns % run.group == 0, "a group size must divide the run");
  require(!stepped || (type.may_step && run.columns % kSteppedColumns == 0 &&
                       kSteppedColumns % run.group == 0),
          "these codes cannot have steps");
  require(!run.from_zero || type.may_count_from_zero, "these codes cannot count from zero");
  const size_t weights = outputs * run.columns;
  const size_t scales = coded ? weights / (stepped ? kSteppedColumns : run.group) : 0;
  const bool second_apart = type.plane_step && type.stored_bits == type.lane_bits;
  require(run.codes.size() == weights * type.stored_bits / 8 &&
              run.scales.size() == scales * run.scale_bytes &&
              (run.zero_points.empty() || run.zero_points.size() == run.scales.size()) &&
              (!stepped || run.steps.size() == weights / run.group) &&
              run.zero_point_steps.size() == (run.zero_points.empty() ? 0 : run.steps.size()) &&
              run.second.size() == (second_apart ? weights / 2 : 0) &&
              run.levels.size() == (type.levels ? sizeof(Run::levels) : 0),
          "a run's arrays do not match its shape");
  for (const int8_t level : run.levels)
    require(level >= -type.centre && level < type.centre, "a level is too large for its weight type");
}

// Every processor has vectors of this size, so this file needs no version for each.
using Words = uint32_t __attribute__((vector_size(16)));
using Longs = uint64_t __attribute__((vector_size(16)));

template <class Vector>
Vector load(const char* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// Nibbles 0..7 become 0 4 1 5 2 6 3 7, so that one mask yields four neighbouring inputs.
Words interleave_nibbles(Words word) {
  Words moved = (word ^ word >> 8) & 0x0000ff00;
  word ^= moved | moved << 8;
  moved = (word ^ word >> 4) & 0x00f000f0;
  return word ^ (moved | moved << 4);
}

// Writes the columns of four rows, `stride` bytes apart.
void store_transposed(const Words (&rows)[4], char* to, size_t stride) {
  const auto& [a, b, c, d] = rows;
  const Longs ab[] = {Longs(Words{a[0], b[0], a[1], b[1]}), Longs(Words{a[2], b[2], a[3], b[3]})};
  const Longs cd[] = {Longs(Words{c[0], d[0], c[1], d[1]}), Longs(Words{c[2], d[2], c[3], d[3]})};
  for (int i = 0; i < 4; i++) {
    const Longs column{ab[i / 2][i % 2], cd[i / 2][i % 2]};
    std::memcpy(to + i * stride, &column, sizeof column);
  }
}

// The rows of one array that a tile holds. Those of its padding are null, and stay zero.
struct TileRows {
  const char* rows[kMaxTileWidth];
  int width;

  // Writes make(item) for `count` items of each row, so that the rows' items alternate.
  template <class Item, class Make>
  char* transpose(size_t first, int count, char* to, Make make) const {
    using Made = decltype(make(Item{}));
    for (int lane = 0; lane < width; lane++)
      for (int i = 0; rows[lane] && i < count; i++) {
        Item item;
        std::memcpy(&item, rows[lane] + (first + i) * sizeof item, sizeof item);
        const Made made = make(item);
        std::memcpy(to + (size_t(i) * width + lane) * sizeof made, &made, sizeof made);
      }
    return to + size_t(count) * width * sizeof(Made);
  }
  template <class Item>
  char* copy(size_t first, int count, char* to) const {
    return transpose<Item>(first, count, to, [](Item item) { return item; });
  }

  // The same for codes, which are most of a file: four rows and four words at a time.
  // make(row, i) gives the row's words from the i-th on.
  template <class Make>
  char* words(size_t first, int count, char* to, Make make) const {
    const size_t stride = width * sizeof(uint32_t);
    for (int i = 0; i < count; i += 4)
      for (int lane = 0; lane < width; lane += 4) {
        Words made[4] = {};
        for (int j = 0; j < 4; j++)
          if (rows[lane + j]) made[j] = make(rows[lane + j], first + i);
        store_transposed(made, to + i * stride + lane * sizeof(uint32_t), stride);
      }
    return to + count * stride;
  }
  // Four columns make a word.
  char* bytes(size_t first, int count, char* to) const {
    return words(first, count, to, [](const char* row, size_t i) { return load<Words>(row + 4 * i); });
  }

  // In these two eight columns make a word. They are stored as nibbles or as bytes.
  char* nibbles(size_t first, int count, char* to) const {
    if (count % 4)  // A half group has only two words.
      return transpose<uint32_t>(first, count, to, [](uint32_t word) { return interleave_nibbles(Words{word})[0]; });
    return words(first, count, to, [](const char* row, size_t i) {
      return interleave_nibbles(load<Words>(row + 4 * i));
    });
  }
  char* nibbles_of_bytes(int shift, size_t first, int count, char* to) const {
    return transpose<uint64_t>(first, count, to, [shift](uint64_t bytes) {
      bytes = bytes >> shift & 0x0f0f0f0f0f0f0f0f;
      return uint32_t(bytes | bytes >> 28);
    });
  }

  // The bits above the fourth of one group, in one word: each four columns take the next place.
  template <int Bits>
  char* high_bits(size_t group, char* to) const {
    using Quads = std::array<uint32_t, 8 / Bits>;
    return transpose<Quads>(group, 1, to, [](const Quads& quads) {
      uint32_t word = 0;
      for (int i = 0; i < 8 / Bits; i++)
        word |= (quads[i] >> 4 & 0x01010101u * ((1 << Bits) - 1)) << Bits * i;
      return word;
    });
  }
};

}  // namespace

Weights::Weights(const std::vector<StoredRun>& runs, int outputs, bool gated, const Kernels& kernels,
                 std::span<Planes> arenas, Pool& pool)
    : gated_(gated), lanes_(kernels.lanes) {
  require(!runs.empty() && outputs > 0 && outputs <= kMaxWidth, "a matrix has no runs or rows");
  require(!gated || outputs % 2 == 0, "a gated matrix needs an even number of rows");
  packed_.outputs = outputs;
  for (const StoredRun& run : runs) add_run(run, kernels);
  packed_.runs = runs_.data();
  packed_.run_count = int(runs_.size());
  packed_.tiles = (outputs + 2 * lanes_ - 1) / (2 * lanes_);
  for (int thread = 0; thread < int(arenas.size()); thread++) {
    const int end = arenas.size() == 1 ? packed_.tiles : pool.first_item(packed_.tiles, thread + 1);
    const int count = end - int(tiles_[0].size());
    for (const int plane : {0, 1}) {
      const size_t bytes = plane ? packed_.second_bytes : packed_.tile_bytes;
      char* data = arenas[thread][plane].take(count * bytes);
      for (int tile = 0; tile < count; tile++) tiles_[plane].push_back(data + tile * bytes);
    }
  }
  packed_.tile_data = tiles_[0].data();
  packed_.second_data = tiles_[1].data();
  pool.for_each(packed_.tiles, [&](int tile, int) {
    for (size_t i = 0; i < runs.size(); i++)
      pack(runs[i], kWeightTypes[runs_[i].type], tile, tiles_[0][tile] + runs_[i].tile_offset,
           tiles_[1][tile] + runs_[i].second_offset);
  });
}

void Weights::add_run(const StoredRun& stored, const Kernels& kernels) {
  Run run{};
  run.type = find_weight_type(stored.type.c_str());
  require(run.type >= 0, "unknown weight type");
  const WeightType& type = kWeightTypes[run.type];
  run.columns = stored.columns, run.group = stored.group;
  require(run.columns > 0 && run.columns % kUnit == 0 && run.columns <= kMaxWidth - packed_.inputs,
          "a run's width must be a multiple of 32");
  check(stored, type, packed_.outputs);
  run.block = std::min(run.group, run.group % 64 ? 32 : 64);
  run.wide_scales = stored.scale_bytes == 4, run.exponents = stored.scale_bytes == 1;
  run.zero_points = !stored.zero_points.empty(), run.steps = !stored.steps.empty();
  run.centre = stored.from_zero ? 0 : type.centre, run.unit = type.unit;
  if (run.exponents) run.unit /= 2;  // Python counts them from 128, and a float from 127.
  for (size_t i = 0; i < stored.levels.size(); i++) run.levels[i] = uint8_t(stored.levels[i] + type.centre);
  run.tile_offset = packed_.tile_bytes, run.second_offset = packed_.second_bytes;
  run.row_offset = packed_.row_bytes;
  runs_.push_back(run);
  if (type.plane_step) {
    run.type = kInt4, run.centre = kWeightTypes[kInt4].centre;
    run.unit *= type.plane_step, run.lift = type.first_plane_lift;
    packed_.second_bytes += size_t(lanes_) * run.columns;
  }
  first_plane_runs_.push_back(run);

  const size_t codes = size_t(run.columns) * (type.lane_bits + type.high_bits) / 8;
  const size_t beside = stored.scales.size() + stored.zero_points.size() + stored.steps.size() +
                        stored.zero_point_steps.size();
  packed_.inputs += run.columns;
  packed_.tile_bytes += 2 * lanes_ * (codes + beside / packed_.outputs);
  packed_.row_bytes += round_up(kernels.linear.prepared_bytes(runs_.back()), 64);
}

Packed Weights::first_plane() const {
  Packed packed = packed_;
  packed.runs = first_plane_runs_.data();
  return packed;
}

int Weights::row_at(int tile, int lane) const {
  const int half = packed_.outputs / 2;
  if (!gated_) return tile * 2 * lanes_ + lane < packed_.outputs ? tile * 2 * lanes_ + lane : -1;
  const int row = tile * lanes_ + lane % lanes_;
  return row < half ? row + lane / lanes_ * half : -1;
}

void Weights::pack(const StoredRun& run, const WeightType& type, int tile, char* to,
                   char* second_to) const {
  const auto rows_of = [&](Bytes all) {
    TileRows rows{{}, all.empty() ? 0 : 2 * lanes_};
    const size_t row_bytes = all.size() / packed_.outputs;
    for (int lane = 0; lane < rows.width; lane++)
      if (const int row = row_at(tile, lane); row >= 0) rows.rows[lane] = all.data() + row_bytes * row;
    return rows;
  };
  const TileRows codes = rows_of(run.codes);
  if (is_float(type)) {
    if (type.lane_bits == 32) codes.copy<float>(0, run.columns, to);
    else codes.copy<uint16_t>(0, run.columns, to);
    return;
  }
  if (!run.second.empty()) rows_of(run.second).nibbles(0, run.columns / 8, second_to);
  else if (type.plane_step) codes.nibbles_of_bytes(0, 0, run.columns / 8, second_to);

  const TileRows floats[] = {rows_of(run.scales), rows_of(run.zero_points)};
  const TileRows steps[] = {rows_of(run.steps), rows_of(run.zero_point_steps)};
  const int sharing = run.steps.empty() ? 1 : kSteppedColumns / run.group, eights = run.group / 8;
  for (int group = 0; group < run.columns / run.group; group++) {
    if (group % sharing == 0) {
      for (const TileRows& rows : floats)
        to = run.scale_bytes == 4   ? rows.copy<float>(group / sharing, 1, to)
             : run.scale_bytes == 2 ? rows.copy<uint16_t>(group / sharing, 1, to)
                                    : rows.copy<uint8_t>(group / sharing, 1, to);
      for (int i = 0; i < sharing; i++)
        for (const TileRows& rows : steps) to = rows.copy<int8_t>(group + i, 1, to);
    }
    if (type.high_bits == 1) to = codes.high_bits<1>(group, to);
    if (type.high_bits == 2) to = codes.high_bits<2>(group, to);
    const size_t first = size_t(group) * eights;
    if (type.lane_bits == 8) to = codes.bytes(2 * first, 2 * eights, to);
    else if (type.stored_bits == 4) to = codes.nibbles(first, eights, to);
    else to = codes.nibbles_of_bytes(type.plane_step ? 4 : 0, first, eights, to);
  }
}

}  // namespace qspec
