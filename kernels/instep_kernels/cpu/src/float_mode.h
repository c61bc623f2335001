// The host program may flush denormals or round another way, and either would change bits.
#pragma once

#include <cfenv>

namespace instep {

// Gives the calling thread IEEE's default arithmetic, and restores its own on leaving the scope.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }
  DefaultFloatMode(const DefaultFloatMode&) = delete;

 private:
  std::fenv_t saved_;
};

}  // namespace instep
