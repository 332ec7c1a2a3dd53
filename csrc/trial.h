#pragma once
#include "jobs.h"

namespace qspec {

struct Trial {
  bool same_bits, faster;
};

// Runs one small linear layer on two sets that pack weights alike. It takes a few milliseconds.
Trial try_linear(const Kernels& candidate, const Kernels& trusted);

}  // namespace qspec
