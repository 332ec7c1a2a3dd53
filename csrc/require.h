#pragma once
#include <stdexcept>

namespace qspec {

// Everything that crosses the native boundary is checked with this before a kernel sees it.
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

}  // namespace qspec
