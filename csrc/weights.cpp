#include "weights.h"

#include "quads.h"
#include "require.h"
#include "weights_blocks.h"

namespace qspec {
namespace {

constexpr int kMaxWidth = 1 << 22;

void check_format(const StoredRun& run, const WeightType& type, bool zero_points, bool stepped) {
  const bool coded = !is_float(type);
  const bool whole_units = run.group > 0 && run.group % kUnit == 0;
  require(!coded || (type.only_group ? run.group == type.only_group
                                     : whole_units || (type.half_groups && run.group == kUnit / 2)),
          "a group size must be a multiple of 32, or one that its weight type has");
  require(!coded || run.scale_bytes == 2 || run.scale_bytes == 4 ||
              (run.scale_bytes == 1 && type.levels && !stepped && !zero_points),
          "scales must be floats, or the exponents of plain levels");
  require(!coded || run.columns % run.group == 0, "a group size must divide the run");
  require(!stepped || (type.may_step && run.columns % kSteppedColumns == 0 &&
                       kSteppedColumns % run.group == 0),
          "these codes cannot have steps");
  require(!run.from_zero || type.may_count_from_zero, "these codes cannot count from zero");
  require(run.levels.size() == (type.levels ? sizeof(Run::levels) : 0), "only levels have a table of 16");
  for (const int8_t level : run.levels)
    require(level >= -type.centre && level < type.centre, "a level is too large for its weight type");
}

void check_arrays(const StoredRun& run, const WeightType& type, size_t outputs) {
  const bool coded = !is_float(type), stepped = !run.steps.empty();
  const size_t weights = outputs * run.columns;
  const size_t scales = coded ? weights / (stepped ? kSteppedColumns : run.group) : 0;
  const bool second_apart = type.plane_step && type.stored_bits == type.lane_bits;
  require(run.codes.size() == weights * type.stored_bits / 8 &&
              run.scales.size() == scales * run.scale_bytes &&
              (run.zero_points.empty() || run.zero_points.size() == run.scales.size()) &&
              (!stepped || run.steps.size() == weights / run.group) &&
              run.zero_point_steps.size() == (run.zero_points.empty() ? 0 : run.steps.size()) &&
              run.second.size() == (second_apart ? weights / 2 : 0),
          "a run's arrays do not match its shape");
}

// Nibbles 0..7 become 0 4 1 5 2 6 3 7, so that one mask yields four neighbouring inputs.
Quad interleave_nibbles(Quad word) {
  Quad moved = (word ^ word >> 8) & 0x0000ff00;
  word ^= moved | moved << 8;
  moved = (word ^ word >> 4) & 0x00f000f0;
  return word ^ (moved | moved << 4);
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
        Quad made[4] = {};
        for (int j = 0; j < 4; j++)
          if (rows[lane + j]) made[j] = make(rows[lane + j], first + i);
        store_transposed(made, to + i * stride + lane * sizeof(uint32_t), stride);
      }
    return to + count * stride;
  }
  // Four columns make a word.
  char* bytes(size_t first, int count, char* to) const {
    return words(first, count, to, [](const char* row, size_t i) { return load_quad(row + 4 * i); });
  }

  // In these two eight columns make a word. They are stored as nibbles or as bytes.
  char* nibbles(size_t first, int count, char* to) const {
    if (count % 4)  // A half group has only two words.
      return transpose<uint32_t>(first, count, to,
                                 [](uint32_t word) { return interleave_nibbles(Quad{word})[0]; });
    return words(first, count, to, [](const char* row, size_t i) {
      return interleave_nibbles(load_quad(row + 4 * i));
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
    : gated_(gated), lanes_(kernels.lanes), expand_(kernels.expand) {
  require(!runs.empty() && outputs > 0 && outputs <= kMaxWidth, "a matrix has no runs or rows");
  require(!gated || outputs % 2 == 0, "a gated matrix needs an even number of rows");
  packed_.outputs = outputs;
  if (runs.size() == 1 && !runs[0].layout.empty()) pack_blocks(runs[0], kernels, arenas, pool);
  else pack_arrays(runs, kernels, arenas, pool);
}

void Weights::pack_arrays(const std::vector<StoredRun>& runs, const Kernels& kernels, std::span<Planes> arenas,
                          Pool& pool) {
  for (const StoredRun& stored : runs) {
    const int index = find_type(kWeightTypes, stored.type.c_str());
    const Run run = describe(stored, index, !stored.zero_points.empty(), !stored.steps.empty());
    const WeightType& type = kWeightTypes[index];
    check_arrays(stored, type, packed_.outputs);
    const size_t codes = size_t(run.columns) * (type.lane_bits + type.high_bits) / 8;
    const size_t beside = stored.scales.size() + stored.zero_points.size() + stored.steps.size() +
                          stored.zero_point_steps.size();
    add_run(run, codes + beside / packed_.outputs, kernels);
  }
  allocate(arenas, pool);
  pool.for_each(packed_.tiles, [&](int tile, int) {
    for (size_t i = 0; i < runs.size(); i++)
      pack(runs[i], kWeightTypes[runs_[i].type], tile, tiles_[0][tile] + runs_[i].tile_offset,
           tiles_[1][tile] + runs_[i].second_offset);
  });
}

void Weights::pack_blocks(const StoredRun& stored, const Kernels& kernels, std::span<Planes> arenas,
                          Pool& pool) {
  const BlockLayout layout(stored.layout);
  const int blocks = stored.columns / layout.columns;
  const size_t row_bytes = size_t(blocks) * layout.size;
  require(stored.columns % layout.columns == 0 && stored.codes.size() == packed_.outputs * row_bytes &&
              8 * stored.scale_bytes == layout.scales.bits,
          "a run's blocks do not match its shape");
  std::vector<BitMoves> planes;
  if (const int compact = find_type(kCompactTypes, stored.type.c_str()); compact >= 0) {
    planes.push_back(compact_moves(layout, kCompactTypes[compact]));
    add_compact_runs(stored, layout, compact, kernels);
  } else {
    const int index = find_type(kWeightTypes, stored.type.c_str());
    const Run run = describe(stored, index, layout.zero_points.count, layout.steps.count);
    planes.push_back(first_plane_moves(layout, kWeightTypes[index], run.group));
    if (kWeightTypes[index].plane_step) planes.push_back(second_plane_moves(layout));
    add_run(run, blocks * planes[0].lane_bytes(), kernels);
  }
  allocate(arenas, pool);
  pool.for_each(packed_.tiles, [&](int tile, int) {
    const char* rows[kMaxTileWidth] = {};
    for (int lane = 0; lane < 2 * lanes_; lane++)
      if (const int row = row_at(tile, lane); row >= 0) rows[lane] = stored.codes.data() + row * row_bytes;
    for (size_t plane = 0; plane < planes.size(); plane++)
      planes[plane].apply(rows, 2 * lanes_, blocks, tiles_[plane][tile]);
  });
}

void Weights::add_compact_runs(const StoredRun& stored, const BlockLayout& layout, int index,
                               const Kernels& kernels) {
  const CompactType& type = kCompactTypes[index];
  require(stored.group == type.group, "a group size must be the one that its weight type has");
  const std::vector<uint16_t> entries = packed_codebook(stored.codebook, type);
  std::ranges::copy(entries, codebook_.reserve(entries.size()));
  packed_.compact = true;
  Run run = describe(stored, kSmallLevels, type.zero_points, false);
  run.wide_scales = true;
  run.compact_type = index, run.compact_unit = 1.0f / float(1 << layout.scale_shift);
  run.codebook = codebook_.data();
  const int used_bits = (type.entry_columns == 4 ? 0b111 : 0b11) | (type.sign_columns ? 0b1000 : 0);
  for (int code = 0; code < 16; code++) run.levels[code] = run.levels[code & used_bits];
  for (int first = 0; first < stored.columns; first += kExpandedColumns) {
    run.columns = std::min(kExpandedColumns, stored.columns - first);
    add_run(run, run.columns / kSteppedColumns * compact_bytes(type), kernels);
  }
}

Run Weights::describe(const StoredRun& stored, int index, bool zero_points, bool steps) const {
  require(index >= 0, "unknown weight type");
  const WeightType& type = kWeightTypes[index];
  Run run{};
  run.type = index, run.columns = stored.columns, run.group = stored.group;
  require(run.columns > 0 && run.columns % kUnit == 0 && run.columns <= kMaxWidth - packed_.inputs,
          "a run's width must be a multiple of 32");
  check_format(stored, type, zero_points, steps);
  run.block = std::min(run.group, run.group % 64 ? 32 : 64);
  run.wide_scales = stored.scale_bytes == 4, run.exponents = stored.scale_bytes == 1;
  run.zero_points = zero_points, run.steps = steps;
  run.centre = stored.from_zero ? 0 : type.centre, run.unit = type.unit;
  if (run.exponents) run.unit /= 2;  // Python counts them from 128, and a float from 127.
  for (size_t i = 0; i < stored.levels.size(); i++) run.levels[i] = uint8_t(stored.levels[i] + type.centre);
  return run;
}

// `lane_bytes` is what the run takes for one output in the first plane.
void Weights::add_run(Run run, size_t lane_bytes, const Kernels& kernels) {
  const WeightType& type = kWeightTypes[run.type];
  run.tile_offset = packed_.tile_bytes, run.second_offset = packed_.second_bytes;
  run.row_offset = packed_.row_bytes;
  runs_.push_back(run);
  if (type.plane_step) {
    run.type = kInt4, run.centre = kWeightTypes[kInt4].centre;
    run.unit *= type.plane_step, run.lift = type.first_plane_lift;
    packed_.second_bytes += size_t(lanes_) * run.columns;
  }
  first_plane_runs_.push_back(run);
  packed_.inputs += run.columns;
  packed_.tile_bytes += 2 * lanes_ * lane_bytes;
  packed_.row_bytes += round_up(kernels.linear.prepared_bytes(runs_.back()), 64);
}

void Weights::allocate(std::span<Planes> arenas, const Pool& pool) {
  packed_.runs = runs_.data();
  packed_.run_count = int(runs_.size());
  packed_.tiles = (packed_.outputs + 2 * lanes_ - 1) / (2 * lanes_);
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
