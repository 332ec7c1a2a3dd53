// Every kernel, compiled for the instruction set of the including file.
#include "exp.h"
#include "fetch.h"
#include "crossed.h"
#include "rows.h"
#include "prepare.h"
#include "codes.h"
#include "linear.h"
#include "store_kv.h"
#include "attention.h"
#include "delta.h"
#include "logits.h"
#include "grids.h"

// Reads memory as fast as this instruction set can: the yardstick for decoding.
float read(const char* data, size_t bytes) {
  I seen{};
  Lookahead ahead{uintptr_t(data), kPair};
  for (const char* at = data; at < data + bytes; at += kPair) {
    ahead.advance<true>();
    seen ^= load<I>(at) ^ load<I>(at + sizeof(I));
  }
  return sum_of(to_float(seen));
}

constexpr Kernels kTable{kName,   kLanes,     kMostRows,    prepare, multiply, store_kv,
                         attend,  merge,      delta,        norm,    gate,     soft_cap,
                         top_two, next_above, exponentiate, race,    search_grids, read};
