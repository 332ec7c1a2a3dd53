#pragma once
#include <cfenv>

namespace qspec {

// Holds its thread to rule 2 of arithmetic.h while it lives. A library that was built with
// -ffast-math can make the thread that loads it, and all that this starts, flush denormals to zero.
class DefaultFloats {
 public:
  DefaultFloats() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloats(const DefaultFloats&) = delete;
  ~DefaultFloats() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
};

}  // namespace qspec
