// Keeps our own errors from reaching the job.
#pragma once

#include <exception>
#include <string_view>

namespace commlens {

/// Prints a warning to standard error, unless this process has given the same one before.
void warnOnce(std::string_view what, std::string_view why) noexcept;

/// Runs our own code inside the job, where a fault of ours may cost an event but nothing else.
template <typename Action>
void contained(const Action& action) noexcept {
  try {
    action();
  } catch (const std::exception& error) {
    warnOnce("some operations were not recorded", error.what());
  }
}

}  // namespace commlens
