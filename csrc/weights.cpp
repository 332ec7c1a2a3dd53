#include "weights.h"

#include "require.h"

namespace qspec {
namespace {

constexpr int kMaxWidth = 1 << 22, kMaxTileWidth = 32;

bool has_planes(Code code) { return code == Code::kPlanes || code == Code::kHalves; }
bool stored_as_bytes(Code code) {
  return code == Code::kInt5 || code == Code::kInt6 || code == Code::kHalves;
}

int centre_of(const StoredRun& run) {
  if (run.from_zero) return 0;
  return run.code <= Code::kInt8 ? 1 << (packed_bits(run.code) - 1) : 128;
}

void check(const StoredRun& run, size_t outputs) {
  const bool coded = run.code < Code::kHalf, stepped = !run.steps.empty();
  const int only_group = run.code == Code::kInt5 ? 32 : run.code == Code::kInt6 ? 16 : 0;
  require(!coded || (only_group ? run.group == only_group : run.group > 0 && run.group % kUnit == 0),
          "a group size must be a multiple of 32, but 32 for 5 bits and 16 for 6");
  require(!coded || run.columns % run.group == 0, "a group size must divide the run");
  require(!stepped || (run.code <= Code::kLevels && run.columns % kSteppedColumns == 0 &&
                       kSteppedColumns % run.group == 0),
          "these codes cannot have steps");
  require(!run.from_zero || run.code < Code::kInt8, "these codes cannot count from zero");
  const size_t weights = outputs * run.columns;
  const size_t scales = coded ? weights / (stepped ? kSteppedColumns : run.group) : 0;
  require(run.codes.size() == weights * (stored_as_bytes(run.code) ? 8 : packed_bits(run.code)) / 8 &&
              run.scales.size() == scales * (run.wide_scales ? 4 : 2) &&
              (run.offsets.empty() || run.offsets.size() == run.scales.size()) &&
              (!stepped || run.steps.size() == weights / run.group) &&
              run.offset_steps.size() == (run.offsets.empty() ? 0 : run.steps.size()) &&
              run.second.size() == (run.code == Code::kPlanes ? weights / 2 : 0) &&
              run.levels.size() == (run.code == Code::kLevels ? sizeof(Run::levels) : 0),
          "a run's arrays do not match its shape");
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

Weights::Weights(const std::vector<StoredRun>& runs, int outputs, bool gated, int lanes,
                 std::span<Planes> arenas, Pool& pool)
    : gated_(gated), lanes_(lanes) {
  require(!runs.empty() && outputs > 0 && outputs <= kMaxWidth, "a matrix has no runs or rows");
  require(!gated || outputs % 2 == 0, "a gated matrix needs an even number of rows");
  packed_.outputs = outputs;
  for (const StoredRun& run : runs) add_run(run);
  packed_.runs = runs_.data();
  packed_.run_count = int(runs_.size());
  packed_.tiles = (outputs + 2 * lanes - 1) / (2 * lanes);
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
      pack(runs[i], tile, tiles_[0][tile] + runs_[i].tile_offset,
           tiles_[1][tile] + runs_[i].second_offset);
  });
}

void Weights::add_run(const StoredRun& stored) {
  require(stored.code >= Code::kInt4 && stored.code <= Code::kFloat, "unknown kind of weight");
  const int columns = stored.columns;
  require(columns > 0 && columns % kUnit == 0 && columns <= kMaxWidth - packed_.inputs,
          "a run's width must be a multiple of 32");
  check(stored, packed_.outputs);
  Run run{};
  run.code = stored.code, run.columns = columns, run.group = stored.group;
  run.block = std::min(run.group, run.group % 64 ? 32 : 64);
  run.wide_scales = stored.wide_scales;
  run.offsets = !stored.offsets.empty(), run.steps = !stored.steps.empty();
  run.centre = centre_of(stored);
  run.unit = run.code == Code::kPlanes ? 1.0f / 8 : 1.0f;
  for (size_t i = 0; i < stored.levels.size(); i++) run.levels[i] = uint8_t(stored.levels[i] + 128);
  run.tile_offset = packed_.tile_bytes, run.second_offset = packed_.second_bytes;
  run.row_offset = packed_.row_bytes;
  runs_.push_back(run);
  if (has_planes(run.code)) {
    // A high half stands for the middle of the 16 codes that share it.
    const bool halves = run.code == Code::kHalves;
    run.code = Code::kInt4, run.centre = 8, run.unit = halves ? 16 : 1, run.lift = halves ? 8 : 0;
    packed_.second_bytes += size_t(lanes_) * columns;
  }
  first_plane_runs_.push_back(run);

  const size_t beside = stored.scales.size() + stored.offsets.size() + stored.steps.size() +
                        stored.offset_steps.size();
  packed_.inputs += columns;
  packed_.tile_bytes +=
      2 * lanes_ * (size_t(columns) * packed_bits(stored.code) / 8 + beside / packed_.outputs);
  const bool coded = stored.code < Code::kHalf;
  packed_.row_bytes +=
      round_up(coded ? 2 * columns + columns / run.block * sizeof(BlockMeta) : 4 * columns, 64);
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

void Weights::pack(const StoredRun& run, int tile, char* to, char* second_to) const {
  const auto rows_of = [&](Bytes all) {
    TileRows rows{{}, all.empty() ? 0 : 2 * lanes_};
    const size_t row_bytes = all.size() / packed_.outputs;
    for (int lane = 0; lane < rows.width; lane++)
      if (const int row = row_at(tile, lane); row >= 0) rows.rows[lane] = all.data() + row_bytes * row;
    return rows;
  };
  const TileRows codes = rows_of(run.codes);
  if (run.code >= Code::kHalf) {
    if (run.code == Code::kFloat) codes.copy<float>(0, run.columns, to);
    else codes.copy<uint16_t>(0, run.columns, to);
    return;
  }
  if (run.code == Code::kPlanes) rows_of(run.second).nibbles(0, run.columns / 8, second_to);
  if (run.code == Code::kHalves) codes.nibbles_of_bytes(0, 0, run.columns / 8, second_to);

  const TileRows floats[] = {rows_of(run.scales), rows_of(run.offsets)};
  const TileRows steps[] = {rows_of(run.steps), rows_of(run.offset_steps)};
  const int sharing = run.steps.empty() ? 1 : kSteppedColumns / run.group, eights = run.group / 8;
  for (int group = 0; group < run.columns / run.group; group++) {
    if (group % sharing == 0) {
      for (const TileRows& rows : floats)
        to = run.wide_scales ? rows.copy<float>(group / sharing, 1, to)
                             : rows.copy<uint16_t>(group / sharing, 1, to);
      for (int i = 0; i < sharing; i++)
        for (const TileRows& rows : steps) to = rows.copy<int8_t>(group + i, 1, to);
    }
    if (run.code == Code::kInt5) to = codes.high_bits<1>(group, to);
    if (run.code == Code::kInt6) to = codes.high_bits<2>(group, to);
    const size_t first = size_t(group) * eights;
    if (run.code == Code::kInt8) to = codes.bytes(2 * first, 2 * eights, to);
    else if (!stored_as_bytes(run.code)) to = codes.nibbles(first, eights, to);
    else to = codes.nibbles_of_bytes(run.code == Code::kHalves ? 4 : 0, first, eights, to);
  }
}

}  // namespace qspec
