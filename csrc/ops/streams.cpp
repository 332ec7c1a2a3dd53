// The ops on several residual streams, which lie side by side in a row.
#include <array>
#include <cmath>

#include "../model.h"
#include "../require.h"

namespace qspec {
namespace {

constexpr int kMaxStreams = 16;
constexpr int kMixedColumns = 512;  // So many of every stream stay in the L1 cache.
constexpr float kLeastMatch = 1e-6f;

int stream_width(int width, int streams) {
  require(streams > 0 && streams <= kMaxStreams && width % streams == 0,
          "the streams must divide their row");
  return width / streams;
}

}  // namespace

void Model::add_norm_streams(int streams, int source, int target, Floats weight) {
  const int width = stream_width(width_of(source), streams);
  require(int(weight.size()) == width_of(source) && source != target, "a norm does not fit its row");
  require_width(target, width_of(source));
  ops_.push_back([=, this] {
    const Rows from = rows_of(source), to = rows_of(target);
    for_rows([&](int row) {
      for (int i = 0; i < streams * width; i += width)
        kernels_.norm(from[row] + i, &weight[i], width, eps_, Epilogue::kStore, to[row] + i);
    });
  });
}

void Model::add_mix_streams(int streams, int source, int target, int gates) {
  const int width = stream_width(width_of(source), streams);
  require(source != target && gates != target, "streams are mixed into another buffer");
  require_width(target, width);
  if (gates >= 0) require_width(gates, streams * width);
  ops_.push_back([=, this] {
    for_rows([&](int row) {
      for (int first = 0; first < width; first += kMixedColumns) {
        const int count = std::min(width - first, kMixedColumns);
        float* __restrict sums = rows_of(target)[row] + first;
        std::fill_n(sums, count, 0.0f);
        for (int at = first; at < streams * width; at += width) {
          alignas(64) float gated[kMixedColumns];
          std::copy_n(rows_of(source)[row] + at, count, gated);
          if (gates >= 0)
            kernels_.gate(rows_of(gates)[row] + at, false, Activation::kSigmoid, count, gated);
          for (int i = 0; i < count; i++) sums[i] += gated[i] * (1.0f / float(streams));
        }
      }
    });
  });
}

void Model::add_spread_over_streams(int source, int target, int gates, float scale, int epilogue) {
  const int streams = width_of(target) / width_of(source);
  const int width = stream_width(width_of(target), streams);
  require(source != target, "a row is spread into another buffer");
  require_width(source, width);
  if (gates >= 0) require_width(gates, streams);
  ops_.push_back([=, this] {
    for_rows([&](int row) {
      std::array<float, kMaxStreams> shares;
      shares.fill(scale);
      if (gates >= 0)
        kernels_.gate(rows_of(gates)[row], false, Activation::kSigmoid, streams, shares.data());
      const float* __restrict from = rows_of(source)[row];
      float* __restrict to = rows_of(target)[row];
      if (Epilogue(epilogue) != Epilogue::kAdd) std::fill_n(to, streams * width, 0.0f);
      for (int stream = 0; stream < streams; stream++, to += width)
        for (int i = 0; i < width; i++) to[i] += shares[stream] * from[i];
    });
  });
}

void Model::add_match_streams(int streams, int source, int other, int target) {
  const int width = stream_width(width_of(source), streams);
  require(source != target && other != target, "streams are matched into another buffer");
  require_width(other, streams * width);
  require_width(target, streams);
  ops_.push_back([=, this] {
    for_rows([&](int row) {
      const float *a = rows_of(source)[row], *b = rows_of(other)[row];
      for (int stream = 0; stream < streams; stream++) {
        double sum = 0;
        for (int i = 0; i < width; i++) sum += *a++ * *b++;
        const float match = float(sum) / std::sqrt(float(width));
        const float size = std::sqrt(std::max(std::fabs(match), kLeastMatch));
        rows_of(target)[row][stream] = match == 0 ? 0 : std::copysign(size, match);
      }
    });
  });
}

}  // namespace qspec
