#include "process/fault.h"

#include <array>
#include <atomic>
#include <cstdio>
#include <functional>

namespace commlens {
namespace {

/// A cause may have a number in it that changes from op to op.
constexpr size_t kMostWarnings = 32;

/// Without a lock, which a forked child could find held.
bool isNew(size_t fault) {
  static std::array<std::atomic<size_t>, kMostWarnings> seen{};
  for (std::atomic<size_t>& slot : seen) {
    size_t known = 0;
    if (slot.compare_exchange_strong(known, fault) || known == fault) {
      return known == 0;
    }
  }
  return false;
}

}  // namespace

void warnOnce(std::string_view what, std::string_view why) noexcept {
  why = why.substr(0, why.find('\n'));
  const std::hash<std::string_view> hash;
  if (isNew(((31 * hash(what)) + hash(why)) | 1)) {
    std::fprintf(stderr, "commlens: warning: %.*s: %.*s\n", static_cast<int>(what.size()),
                 what.data(), static_cast<int>(why.size()), why.data());
  }
}

}  // namespace commlens
