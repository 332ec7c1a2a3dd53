#include "weights.h"

#include <bit>
#include <cmath>

#include "require.h"

namespace qspec {
namespace {

constexpr int kMaxWidth = 1 << 22;

int bits_of(Code code) {
  constexpr int kBits[] = {4, 8, 16, 16, 32};
  return kBits[int(code)];
}

template <class T>
T read(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

float read_float(const char* from, Code code) {
  if (code == Code::kFloat) return read<float>(from);
  const uint32_t bits = read<uint16_t>(from);
  if (code == Code::kBfloat) return std::bit_cast<float>(bits << 16);
  const float size = std::bit_cast<float>((bits & 0x7fff) << 13) * 0x1p112f;
  return bits & 0x8000 ? -size : size;
}

// Nibbles 0..7 become 0 4 1 5 2 6 3 7, so that one mask yields four neighbouring inputs.
uint32_t interleave_nibbles(uint32_t word) {
  uint32_t moved = (word ^ word >> 8) & 0x0000ff00;
  word ^= moved | moved << 8;
  moved = (word ^ word >> 4) & 0x00f000f0;
  return word ^ (moved | moved << 4);
}

// Copies `count` items of each row so that the rows' items alternate. Null rows stay zero.
template <class T>
char* transpose(const char* const* rows, int width, size_t first, int count, char* to) {
  for (int lane = 0; lane < width; lane++)
    for (int i = 0; rows[lane] && i < count; i++)
      std::memcpy(to + (size_t(i) * width + lane) * sizeof(T), rows[lane] + (first + i) * sizeof(T),
                  sizeof(T));
  return to + size_t(count) * width * sizeof(T);
}

}  // namespace

Weights::Weights(const std::vector<StoredRun>& runs, int outputs, bool gated, int lanes,
                 std::span<Arena> arenas, Pool& pool)
    : gated_(gated), lanes_(lanes) {
  require(!runs.empty() && outputs > 0 && outputs <= kMaxWidth, "a matrix has no runs or rows");
  require(!gated || outputs % 2 == 0, "a gated matrix needs an even number of rows");
  for (const StoredRun& run : runs) {
    require(run.code >= Code::kInt4 && run.code <= Code::kFloat, "unknown kind of weight");
    require(run.columns > 0 && run.columns % kUnit == 0 && run.columns <= kMaxWidth - packed_.inputs,
            "a run's width must be a multiple of 32");
    const bool coded = run.code <= Code::kInt8;
    require(!coded || (run.group > 0 && run.group % kUnit == 0 && run.columns % run.group == 0),
            "a group size must be a multiple of 32 that divides the run");
    const size_t code_bytes = size_t(run.columns) * bits_of(run.code) / 8;
    const size_t scale_bytes = coded ? run.columns / run.group * (run.wide_scales ? 4 : 2) : 0;
    require(run.codes.size() == code_bytes * outputs && run.scales.size() == scale_bytes * outputs &&
                (run.offsets.empty() || run.offsets.size() == run.scales.size()),
            "a run's arrays do not match its shape");
    const int block = run.group % 64 ? 32 : 64;
    runs_.push_back({run.code, run.columns, run.group, block, run.wide_scales, !run.offsets.empty(),
                     packed_.tile_bytes, packed_.row_bytes});
    packed_.inputs += run.columns;
    packed_.tile_bytes += 2 * lanes * (code_bytes + scale_bytes * (run.offsets.empty() ? 1 : 2));
    packed_.row_bytes += round_up(
        coded ? 2 * run.columns + run.columns / block * sizeof(BlockMeta) : 4 * run.columns, 64);
  }
  packed_.runs = runs_.data();
  packed_.run_count = int(runs_.size());
  packed_.outputs = outputs;
  packed_.tiles = (outputs + 2 * lanes - 1) / (2 * lanes);
  for (int thread = 0; thread < int(arenas.size()); thread++) {
    const int end = arenas.size() == 1 ? packed_.tiles : pool.first_item(packed_.tiles, thread + 1);
    const int count = end - int(tiles_.size());
    char* data = arenas[thread].take(count * packed_.tile_bytes);
    for (int tile = 0; tile < count; tile++) tiles_.push_back(data + tile * packed_.tile_bytes);
  }
  packed_.tile_data = tiles_.data();
  pool.for_each(packed_.tiles, [&](int tile, int) {
    for (size_t i = 0; i < runs.size(); i++)
      pack(runs[i], tile, tiles_[tile] + runs_[i].tile_offset);
  });
}

int Weights::row_at(int tile, int lane) const {
  const int half = packed_.outputs / 2;
  if (!gated_) return tile * 2 * lanes_ + lane < packed_.outputs ? tile * 2 * lanes_ + lane : -1;
  const int row = tile * lanes_ + lane % lanes_;
  return row < half ? row + lane / lanes_ * half : -1;
}

void Weights::pack(const StoredRun& run, int tile, char* to) const {
  const int width = 2 * lanes_;
  const char *codes[32], *scales[32], *offsets[32];
  for (int lane = 0; lane < width; lane++) {
    const int row = row_at(tile, lane);
    const auto row_of = [&](Bytes all) {
      return row < 0 || all.empty() ? nullptr : all.data() + all.size() / packed_.outputs * row;
    };
    codes[lane] = row_of(run.codes);
    scales[lane] = row_of(run.scales);
    offsets[lane] = row_of(run.offsets);
  }
  if (run.code > Code::kInt8) {
    (run.code == Code::kFloat ? transpose<float> : transpose<uint16_t>)(codes, width, 0,
                                                                        run.columns, to);
    return;
  }
  const auto copy_scales = run.wide_scales ? transpose<float> : transpose<uint16_t>;
  const int words = run.group * bits_of(run.code) / 32;
  for (int group = 0; group < run.columns / run.group; group++) {
    to = copy_scales(scales, width, group, 1, to);
    if (!run.offsets.empty()) to = copy_scales(offsets, width, group, 1, to);
    auto* packed = reinterpret_cast<uint32_t*>(to);
    to = transpose<uint32_t>(codes, width, size_t(group) * words, words, to);
    if (run.code == Code::kInt4)
      for (int i = 0; i < words * width; i++) packed[i] = interleave_nibbles(packed[i]);
  }
}

void Weights::dequantize_row(int row, float* out) const {
  const int width = 2 * lanes_, lane = row % width;
  const char* at = tiles_[row / width];
  const auto next_float = [&](Code code) {
    const int bytes = bits_of(code) / 8;
    at += width * bytes;
    return read_float(at + (lane - width) * bytes, code);
  };
  for (const Run& run : runs_) {
    if (run.code > Code::kInt8) {
      for (int i = 0; i < run.columns; i++) *out++ = next_float(run.code);
      continue;
    }
    const Code scale_code = run.wide_scales ? Code::kFloat : Code::kHalf;
    const int bits = bits_of(run.code), centre = 1 << (bits - 1);
    for (int first = 0; first < run.columns; first += run.group) {
      const float scale = next_float(scale_code), offset = run.offsets ? next_float(scale_code) : 0;
      for (int i = 0; i < run.group; i += 32 / bits, at += 4 * width) {
        const uint32_t word = read<uint32_t>(at + 4 * lane);
        for (int j = 0; j < 32 / bits; j++) {
          const int code = word >> (j % 4 * 8 + j / 4 * 4) & (2 * centre - 1);
          *out++ = scale * float(code - centre) + offset;
        }
      }
    }
  }
}

}  // namespace qspec
