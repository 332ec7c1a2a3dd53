// Every kernel, compiled for the instruction set of the including file.
#include "exp.h"
#include "prepare.h"
#include "linear.h"
#include "store_kv.h"
#include "attention.h"
#include "logits.h"

// Reads memory as fast as this instruction set can: the yardstick for decoding.
float read(const char* data, size_t bytes) {
  I seen{};
  for (size_t line = 0; line < bytes; line += 64) {
    prefetch(data + line + kPrefetchBytes);
    for (size_t i = 0; i < 64; i += sizeof(I)) seen ^= load<I>(data + line + i);
  }
  return sum_of(to_float(seen));
}

static_assert(kTileRows <= kMaxTileRows);
constexpr Kernels kTable{kName, kLanes,  kTileRows,  prepare,      multiply, store_kv, attend,
                         merge, top_two, next_above, exponentiate, race,     read};
