// The clocks that a record's times are read from.
#pragma once

#include <chrono>
#include <cstdint>
#include <ctime>

namespace commlens::record {

inline constexpr int64_t kNsPerSecond = 1'000'000'000;

constexpr int64_t nanoseconds(std::chrono::nanoseconds duration) {
  return duration.count();
}

inline int64_t readClockNs(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return (now.tv_sec * kNsPerSecond) + now.tv_nsec;
}

/// The clock of every event: the one behind Python's time.monotonic_ns().
inline int64_t nowNs() {
  return readClockNs(CLOCK_MONOTONIC);
}

inline int64_t unixNowNs() {
  return readClockNs(CLOCK_REALTIME);
}

}  // namespace commlens::record
