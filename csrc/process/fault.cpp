#include "process/fault.h"

#include <atomic>
#include <cstdio>

namespace commlens {

void warnOnce(std::string_view what, std::string_view why) noexcept {
  static std::atomic_flag warned;
  if (!warned.test_and_set()) {
    why = why.substr(0, why.find('\n'));
    std::fprintf(stderr, "commlens: warning: %.*s: %.*s\n", static_cast<int>(what.size()),
                 what.data(), static_cast<int>(why.size()), why.data());
  }
}

}  // namespace commlens
