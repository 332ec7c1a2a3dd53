#pragma once
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "jobs.h"
#include "memory.h"

namespace qspec {

// The fields of rows.Sampling.
struct Sampling {
  float temperature = 0, top_p = 1, min_p = 0;
  float presence_penalty = 0, frequency_penalty = 0, repetition_penalty = 1;
  int top_k = 0, prompt_length = 0, banned_until = 0, id_limit = INT32_MAX;
  uint64_t stream = 0;
  std::vector<int32_t> banned;
  std::vector<std::pair<int32_t, float>> logit_bias;

  // Counts the best tokens whose order a choice depends on, noise aside.
  int ranked_tokens() const { return temperature > 0 && top_k > 0 ? top_k : 1; }
};

// What to do with one row of logits.
struct Draw {
  const Sampling* sampling;
  int position;  // Where the token to choose will stand.
  int target;    // A token to score instead of choosing one, or -1.
  int logprobs;  // How many alternatives to report, or -1 for no log-probabilities.
  std::span<const int32_t> history;  // The tokens before `position`, where penalties need them.
  const int32_t* mask;               // A set bit allows a token. Null allows all.
  bool drafting;

  uint64_t noise_key() const;
};

struct Choice {
  int token = -1;  // Stays -1 when no token has a finite logit.
  float margin = 0, logprob = 0;
  std::vector<std::pair<int32_t, float>> top;
  int rank = 0;  // The token's place among the logits, from 1, in the order of `top`.
  // Lowering the logit of any other token would not change the choice, unless top_p is on its own.
  std::vector<int32_t> deciding;
};

// The tokens that could decide a choice are found in this order: the likeliest ones, then all that
// could outrank what those turn out to be, then all that noise could lift past the winner so far.
enum class Contest { kLeaders, kRank, kNoise };
enum class TileState : uint8_t { kUnfinished, kWanted, kFinished };
using TileStates = std::span<TileState>;

// One thread's sampler. Its arguments have been checked by the model.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocab);
  // Each of these takes a row that has room for padding to a multiple of 32.
  Choice choose(float* logits, const Draw& draw);
  // Fills in the log-probabilities that the draw asks for.
  void score(float* logits, const Draw& draw, Choice& choice);
  // Marks the tiles that hold this contest's tokens. Those of the contests before it are finished.
  void want_contenders(float* bounds, const Draw& draw, Contest contest, TileStates tiles);

 private:
  const float* adjust(const float* logits, const Draw& draw);
  const std::vector<std::pair<int32_t, float>>& largest(const float* x, int count);
  float nucleus_cutoff(float cutoff, float top_p);

  const Kernels& kernels_;
  int vocab_, padded_;
  Scratch<float> adjusted_, weights_;
  std::vector<int32_t> counts_;
  std::vector<float> boundary_;
  std::vector<std::pair<int32_t, float>> largest_;
};

}  // namespace qspec
