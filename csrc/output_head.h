// An 8-bit output head, held as two planes of four bits so that most passes read only the first.
//
// The first plane gives each logit within a known deviation. A token's bound is that estimate plus
// kBoundDeviations of them, and a choice is defined on the lesser of each logit and its bound. Both
// are upper bounds of that, so a pass may compute either for every token, and the other only for
// the tokens that could decide the choice. Which tokens those were cannot change it, so neither can
// the batch, the width of a tile or a request for log-probabilities, which are the whole head's.
#pragma once
#include <atomic>
#include <vector>

#include "memory.h"
#include "sampler.h"

namespace qspec {

// Low bits are as good as random, so a logit exceeds its bound with a chance under exp(-7 * 7 / 2).
// A bound that is certain would be several times as wide, and leave nearly every token in the race.
constexpr float kBoundDeviations = 7;
// A draft may be wrong now and then. With no second stage at all, SmolLM2-135M would change one
// greedy token in six.
constexpr float kDraftDeviations = 2.5f;

struct OutputHead {
  // What the second plane's codes stand for differs from their middle by this much, in scales.
  static constexpr float kLowBitsDeviation = 4.64f;
  // The estimate rounds activations to this many bits, which adds little to its deviation.
  static constexpr int kEstimateBits = 8;

  struct Row {
    bool open;  // Whether some of its tiles have to be finished.
    std::vector<float> reaches;  // Times a token's scale, each is how far one span may move its logit.
    std::vector<TileState> tiles;
  };

  int linear;
  float cap;  // The soft cap, or 0.
  // One scale for a whole token would not do: its largest weights seldom meet the largest inputs.
  std::vector<int32_t> span_ends;
  std::vector<float> scales;  // [span][token]
  float largest_scale;
  // Lately, this many tiles were finished for each token that a row ranked. It steers only speed.
  float tiles_a_ranked_token = 0;

  // The pass that is running.
  int ranked_tokens = 0, finished_tiles = 0;
  bool whole = true;  // Whether the logits' buffer began as the whole head's, or as bounds.
  std::atomic<bool> lowered;  // Whether a logit of the whole head was above its bound.
  std::vector<Row> rows;
  std::vector<int32_t> wanted;
  Scratch<float> finished;
};

}  // namespace qspec
