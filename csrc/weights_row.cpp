// Reads one row back from packed weights, so that an embedding needs no copy of its own.
#include <bit>

#include "weights.h"

namespace qspec {
namespace {

// This reads through a tile, and sees only one lane's share of each vector.
struct Lane {
  const char* at;
  int width, lane;

  template <class T>
  T next() {
    T value;
    std::memcpy(&value, at + lane * sizeof value, sizeof value);
    at += width * sizeof value;
    return value;
  }
  float next_float(FloatFormat format) {
    if (format == FloatFormat::kSingle) return next<float>();
    const uint32_t bits = next<uint16_t>();
    if (format == FloatFormat::kBfloat) return std::bit_cast<float>(bits << 16);
    const float size = std::bit_cast<float>((bits & 0x7fff) << 13) * 0x1p112f;
    return bits & 0x8000 ? -size : size;
  }
  float next_exponent() { return std::bit_cast<float>(std::max(next<uint8_t>() << 23, 1 << 22)); }
};

float* dequantize_group(const Run& run, Lane& from, Lane& second, float scale, float zero_point,
                        float* out) {
  const WeightType& type = kWeightTypes[run.type];
  const int bits = type.lane_bits == 8 ? 8 : 4, high_bits = type.high_bits;
  const uint32_t high = high_bits ? from.next<uint32_t>() : 0;
  for (int column = 0; column < run.group;) {
    const uint32_t word = from.next<uint32_t>(), finer = type.plane_step ? second.next<uint32_t>() : 0;
    for (int i = 0; i < 32 / bits; i++, column++) {
      const int shift = i % 4 * 8 + i / 4 * 4;
      int code = word >> shift & ((1 << bits) - 1);
      // As in the kernels, two planes make a code whose middle is that of other bytes.
      if (type.plane_step)
        code = type.plane_step * code + (finer >> shift & 15) + (type.plane_step == 8 ? 56 : 0);
      if (high_bits)
        code |= (high >> (i % 4 * 8 + column / 4 * high_bits) & ((1 << high_bits) - 1)) << 4;
      if (type.levels) code = run.levels[code];
      *out++ = scale * float(code - run.centre) + zero_point;
    }
  }
  return out;
}

}  // namespace

void Weights::dequantize_row(int row, float* out) const {
  const int width = 2 * lanes_;
  alignas(64) char expanded[kMaxTileWidth * kExpandedLaneBytes];
  for (const Run& run : runs_) {
    Lane from{tiles_[0][row / width] + run.tile_offset, width, row % width};
    Lane second{tiles_[1][row / width] + run.second_offset, width, row % width};
    if (packed_.compact) expand_(run, from.at, expanded), from.at = expanded;
    if (const WeightType& type = kWeightTypes[run.type]; is_float(type)) {
      for (int i = 0; i < run.columns; i++) *out++ = from.next_float(type.floats);
      continue;
    }
    const FloatFormat format = run.wide_scales ? FloatFormat::kSingle : FloatFormat::kHalf;
    const int sharing = run.steps ? kSteppedColumns / run.group : 1;
    for (int first = 0; first < run.columns; first += sharing * run.group) {
      const float scale = (run.exponents ? from.next_exponent() : from.next_float(format)) * run.unit;
      const float zero_point = run.zero_points ? from.next_float(format) : 0;
      Lane steps = from;
      if (run.steps) from.at += sharing * width * (run.zero_points ? 2 : 1);
      for (int i = 0; i < sharing; i++) {
        const float step = run.steps ? steps.next<int8_t>() : 1;
        const float zero_point_step = run.steps && run.zero_points ? steps.next<int8_t>() : 1;
        out = dequantize_group(run, from, second, scale * step, zero_point * zero_point_step, out);
      }
    }
  }
}

}  // namespace qspec
