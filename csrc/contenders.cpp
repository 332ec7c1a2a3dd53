// Finds the tokens that could still decide a choice, when a row holds upper bounds of its logits.
// Biases, penalties, masks and noise never put a smaller logit above a larger one of the same
// token, so a bound that has been through them is still a bound.
#include <algorithm>
#include <cmath>
#include <functional>

#include "sampler.h"

namespace qspec {
namespace {

// Logits closer than this many temperatures may round to weights that are equal, or out of order.
constexpr float kRoundingRoom = 1e-3f;

}  // namespace

void Sampler::want_contenders(float* bounds, const Draw& draw, Contest contest, TileStates tiles) {
  const Sampling& s = *draw.sampling;
  const int width = 2 * kernels_.lanes, ranked = s.ranked_tokens();
  if (contest == Contest::kNoise && (s.temperature == 0 || s.top_k > 0)) return;
  const auto want = [&](int token) {
    if (tiles[token / width] == TileState::kUnfinished) tiles[token / width] = TileState::kWanted;
  };
  const auto each_finished_tile = [&](const auto& visit) {
    for (int tile = 0; tile < int(tiles.size()); tile++)
      if (tiles[tile] == TileState::kFinished) visit(tile * width);
  };
  std::fill(bounds + vocab_, bounds + padded_, -INFINITY);
  const float* x = adjust(bounds, draw);

  if (contest == Contest::kLeaders) {
    // More than are needed, so that one overrated token does not leave the cut far too low.
    for (const auto& leader : largest(x, 2 * ranked + 2)) want(leader.first);
  } else if (contest == Contest::kRank) {
    boundary_.assign(ranked, -INFINITY);
    each_finished_tile([&](int first) { boundary_.insert(boundary_.end(), x + first, x + first + width); });
    std::erase_if(boundary_, [](float value) { return std::isnan(value); });
    std::ranges::nth_element(boundary_, boundary_.begin() + ranked - 1, std::greater());
    const float cut = std::nextafter(boundary_[ranked - 1] - kRoundingRoom * s.temperature, -INFINITY);
    for (int i = 0; (i = kernels_.next_above(x, i, padded_, cut)) < padded_; i++) want(i);
  } else {
    const float maximum = kernels_.top_two(x, padded_).best;
    if (!std::isfinite(maximum)) return;
    float *weights = weights_.data(), *finished = adjusted_.data();
    kernels_.exponentiate(x, padded_, maximum, s.temperature, weights);
    std::fill_n(finished, padded_, 0.0f);
    each_finished_tile([&](int first) { std::copy_n(weights + first, width, finished + first); });
    const uint64_t key = draw.noise_key();
    const float score = kernels_.race(finished, padded_, s.min_p, key).best * (1 - kRoundingRoom);
    for (int i = 0; (i = kernels_.next_in_race(weights, i, padded_, score, key)) < padded_; i++) want(i);
  }
}

}  // namespace qspec
