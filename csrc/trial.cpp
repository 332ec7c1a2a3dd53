#include "trial.h"

#include <chrono>
#include <random>

#include "weights.h"

namespace qspec {
namespace {

constexpr int kRows = 48, kInputs = 1024, kOutputs = 128, kGroup = 64, kTurns = 10;

// Leaves the layer's outputs in `target`, and returns the time of its products.
std::chrono::nanoseconds run(const Kernels& kernels, LinearJob job, std::vector<float>& target) {
  Scratch<char> prepared;
  Scratch<float> scratch;
  job.row_groups = (kRows + kernels.linear.tile_rows - 1) / kernels.linear.tile_rows;
  job.prepared = prepared.reserve(kRows * job.weights.row_bytes);
  job.target = {target.data(), kOutputs};
  for (int row = 0; row < kRows; row++) kernels.linear.prepare(job, row, scratch.reserve(kInputs));
  const auto start = std::chrono::steady_clock::now();
  for (int tile = 0; tile < job.weights.tiles; tile++) kernels.linear.multiply(job, tile);
  return std::chrono::steady_clock::now() - start;
}

}  // namespace

Trial try_linear(const Kernels& candidate, const Kernels& trusted) {
  std::minstd_rand random;
  const auto numbers = [&](size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = float(random() % 2001) / 1000 - 1;
    return values;
  };
  std::vector<char> codes(kOutputs * kInputs / 2);
  for (char& pair : codes) pair = char(random());
  std::vector<float> scales = numbers(kOutputs * kInputs / kGroup), source = numbers(kRows * kInputs);
  const std::vector<float> gain(kInputs, 1);

  StoredRun stored{};
  stored.type = "int4", stored.columns = kInputs, stored.group = kGroup, stored.scale_bytes = sizeof(float);
  stored.codes = codes;
  stored.scales = stored.zero_points = {reinterpret_cast<char*>(scales.data()), scales.size() * sizeof(float)};
  Planes arenas;
  Pool pool(1);
  const Weights weights({stored}, kOutputs, false, trusted, std::span(&arenas, 1), pool);

  LinearJob job{};
  job.weights = weights.packed();
  job.gain = gain.data(), job.eps = -1;
  job.source = {source.data(), kInputs}, job.rows = kRows;
  std::vector<float> found(kRows * kOutputs), expected(found.size());
  Trial trial{true, true};
  for (const int bits : {8, 16}) {
    job.bits = bits;
    // The least of several turns, since the first wakes the unit and any may lose its core.
    auto ours = std::chrono::nanoseconds::max(), theirs = ours;
    for (int turn = 0; turn < kTurns; turn++) {
      ours = std::min(ours, run(candidate, job, found));
      theirs = std::min(theirs, run(trusted, job, expected));
      trial.same_bits &= found == expected;
    }
    trial.faster &= ours < theirs;
  }
  return trial;
}

}  // namespace qspec
