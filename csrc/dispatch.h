#pragma once
#include <string>
#include <vector>

#include "jobs.h"

namespace qspec {

// The instruction sets that this processor runs, fastest first.
std::vector<const Kernels*> supported_kernels();
const Kernels& kernels_named(const std::string& name);

}  // namespace qspec
