// Every kernel, compiled for the instruction set of the including file. That file defines:
//   kName, kLanes, kRegisters    its name, its floats in a vector, and its vector registers
//   kTileRows, kTileQueries      the most rows, and queries, whose sums stay in registers
//   kTurnPairs, kEightStreams    how far linear.h unrolls its loop, and how fetch.h prefetches
//   kPairsOnly                   whether it multiplies as pairs.h does
//   fused, widen, widen_bfloat, any_above, bytes_to_lanes, bytes_to_words, look_up
//   WordPairs for attention, and store_wide with a Dot, as DotProduct in linear.h describes
// isa/portable/kernels.cpp has the plainest form of each. All of them keep to arithmetic.h.
#include "sums.h"
#include "exp.h"
#include "fetch.h"
#include "crossed.h"
#include "rows.h"
#include "codes.h"
#include "prepare.h"
#include "linear.h"
#include "codebook.h"
#include "compact.h"
#include "store_kv.h"
#include "attention.h"
#include "index.h"
#include "delta.h"
#include "logits.h"
#include "grids.h"

// Reads memory as fast as this instruction set can: the yardstick for decoding.
float read(const char* data, size_t bytes) {
  I seen{};
  Lookahead ahead{.at = uintptr_t(data), .step = kPair, .past_caches = fetches_past_caches()};
  for (const char* at = data; at < data + bytes; at += kPair) {
    ahead.advance<true>();
    seen ^= load<I>(at) ^ load<I>(at + sizeof(I));
  }
  return float(sum_of(seen));
}

// A set with linear kernels of its own passes those in place of kDotKernels. isa/amx shows how they can
// build on the parts of prepare.h and linear.h.
constexpr Kernels kernel_set(LinearKernels linear) {
  return {.name = kName, .lanes = kLanes, .linear = linear, .expand = expand, .store_kv = store_kv,
          .attend = attend, .merge = merge, .index_products = index_products, .delta = delta,
          .norm = norm, .gate = gate, .soft_cap = soft_cap, .top_two = top_two,
          .next_above = next_above, .exponentiate = exponentiate, .next_in_race = next_in_race, .race = race,
          .search_grids = search_grids, .read = read};
}
