#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

namespace qspec {

uint64_t Draw::noise_key() const {
  uint64_t x = sampling->stream + uint64_t(position) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

Sampler::Sampler(const Kernels& kernels, int vocab)
    : kernels_(kernels), vocab_(vocab), padded_(int(round_up(vocab, 32))), counts_(vocab) {
  adjusted_.reserve(padded_);
  weights_.reserve(padded_);
}

const float* Sampler::adjust(const float* logits, const Draw& draw) {
  const Sampling& s = *draw.sampling;
  const bool banning = draw.position < s.banned_until;
  const bool limited = s.id_limit < vocab_;
  if (draw.history.empty() && s.logit_bias.empty() && !banning && !limited && !draw.mask)
    return logits;
  float* x = adjusted_.data();
  std::copy_n(logits, padded_, x);
  for (const auto& [token, bias] : s.logit_bias) x[token] += bias;

  // Bit 0 marks a token of the prompt; the other bits count its uses in the output.
  for (size_t i = 0; i < draw.history.size(); i++) {
    int32_t& count = counts_[draw.history[i]];
    count = int(i) < s.prompt_length ? 1 : count + 2;
  }
  for (const int32_t token : draw.history) {
    const int32_t count = std::exchange(counts_[token], 0);
    if (!count) continue;
    x[token] = x[token] > 0 ? x[token] / s.repetition_penalty : x[token] * s.repetition_penalty;
    if (count > 1) x[token] -= s.frequency_penalty * float(count / 2) + s.presence_penalty;
  }

  if (draw.mask)
    for (int token = 0; token < vocab_; token++)
      if (!(draw.mask[token / 32] >> token % 32 & 1)) x[token] = -INFINITY;
  if (banning)
    for (const int32_t token : s.banned) x[token] = -INFINITY;
  if (limited) std::fill(x + s.id_limit, x + vocab_, -INFINITY);
  return x;
}

// Best first; of equal values, the lower index first.
const std::vector<std::pair<int32_t, float>>& Sampler::largest(const float* x, int count) {
  const auto better = [](const auto& a, const auto& b) {
    return a.second > b.second || (a.second == b.second && a.first < b.first);
  };
  largest_.clear();
  float floor = -INFINITY;
  for (int i = 0; count && (i = kernels_.next_above(x, i, padded_, floor)) < padded_; i++) {
    if (int(largest_.size()) == count) {
      std::pop_heap(largest_.begin(), largest_.end(), better);
      largest_.pop_back();
    }
    largest_.emplace_back(i, x[i]);
    std::push_heap(largest_.begin(), largest_.end(), better);
    if (int(largest_.size()) == count) floor = largest_.front().second;
  }
  std::sort_heap(largest_.begin(), largest_.end(), better);
  return largest_;
}

// The smallest weight in the nucleus. Weights are binned by their leading bits, and only the bin
// where the mass runs out is sorted.
float Sampler::nucleus_cutoff(float cutoff, float top_p) {
  constexpr int kBins = 1024;
  const auto bin_of = [](float weight) {
    return std::min(std::bit_cast<uint32_t>(weight) >> 20, uint32_t(kBins - 1));
  };
  const float* weights = weights_.data();
  // Four sets of bins, so that neighbours in one bin do not wait for each other.
  double mass[kBins][4] = {}, wanted = 0;
  for (int i = 0; i < vocab_; i++)
    if (weights[i] >= cutoff) mass[bin_of(weights[i])][i % 4] += weights[i];
  for (auto& bin : mass) wanted += bin[0] += bin[1] + bin[2] + bin[3];
  wanted *= top_p;
  uint32_t bin = kBins - 1;
  for (; bin > 0 && (mass[bin][0] == 0 || mass[bin][0] < wanted); bin--) wanted -= mass[bin][0];
  boundary_.clear();
  for (int i = 0; i < vocab_; i++)
    if (bin_of(weights[i]) == bin && weights[i] >= cutoff) boundary_.push_back(weights[i]);
  std::sort(boundary_.begin(), boundary_.end(), std::greater());
  for (const float weight : boundary_)
    if ((wanted -= weight) <= 0) return weight;
  return boundary_.empty() ? cutoff : boundary_.back();
}

Choice Sampler::choose(float* logits, const Draw& draw) {
  Choice choice;
  choice.token = draw.target;
  if (draw.target >= 0) return choice;
  std::fill(logits + vocab_, logits + padded_, -INFINITY);
  const Sampling& s = *draw.sampling;
  float* weights = weights_.data();
  const float* x = adjust(logits, draw);
  TopTwo top = kernels_.top_two(x, padded_);
  if (!std::isfinite(top.best)) return choice;
  choice.margin = top.best - top.second;
  choice.deciding = {top.index};
  if (s.temperature > 0) {
    kernels_.exponentiate(x, padded_, top.best, s.temperature, weights);
    float cutoff = s.min_p;
    if (s.top_k > 0 && s.top_k < vocab_) {
      cutoff = std::max(cutoff, weights[largest(x, s.top_k).back().first]);
      const float below = std::nextafter(cutoff, 0.0f);
      for (int i = 0; (i = kernels_.next_above(weights, i, padded_, below)) < padded_; i++)
        choice.deciding.push_back(i);
    }
    if (s.top_p < 1) cutoff = nucleus_cutoff(cutoff, s.top_p);
    top = kernels_.race(weights, padded_, cutoff, draw.noise_key());
    if (top.index >= 0) choice.deciding.push_back(top.index);
    choice.margin = float(log_of(top.best / top.second)) * s.temperature;
  }
  choice.token = top.index;
  return choice;
}

void Sampler::score(float* logits, const Draw& draw, Choice& choice) {
  if (draw.logprobs < 0 || choice.token < 0) return;
  std::fill(logits + vocab_, logits + padded_, -INFINITY);
  float* weights = weights_.data();
  const float maximum = kernels_.top_two(logits, padded_).best;
  const float log_sum = float(log_of(kernels_.exponentiate(logits, padded_, maximum, 1, weights)));
  choice.logprob = logits[choice.token] - maximum - log_sum;
  const float own = logits[choice.token];
  int ahead = 0;
  for (int i = 0; i < choice.token; i++) ahead += logits[i] >= own;
  for (int i = choice.token + 1; i < vocab_; i++) ahead += logits[i] > own;
  choice.rank = ahead + 1;
  choice.top = largest(logits, draw.logprobs);
  for (auto& entry : choice.top) entry.second = entry.second - maximum - log_sum;
}

}  // namespace qspec
