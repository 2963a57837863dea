// How often the heartbeat and the keeper wake. Where a job has no core to spare, it loses all the
// time that they take, and most of that is the waking itself.
#pragma once

#include <chrono>
#include <cstdint>

#include "record/clock.h"

namespace commlens::record {

/// Until it is this old, a run is followed closely: a second would be much of its record.
inline constexpr int64_t kShortRunNs = 120 * kNsPerSecond;

/// The time between two heartbeats, in a run of that age.
constexpr std::chrono::milliseconds beatPeriod(int64_t age_ns) {
  return std::chrono::milliseconds(age_ns < kShortRunNs ? 100 : 250);
}

/// The time between two copies of the record to a local disk.
constexpr std::chrono::milliseconds localCopyPeriod(int64_t age_ns) {
  return std::chrono::milliseconds(age_ns < kShortRunNs ? 100 : 1000);
}

/// A thread that mostly sleeps never waits 0.4 s for a CPU. So if a beat is that much overdue, the
/// process was not running.
constexpr bool wasSuspended(int64_t since_beat_ns, int64_t beat_period_ns) {
  return since_beat_ns - beat_period_ns > nanoseconds(std::chrono::milliseconds(400));
}

}  // namespace commlens::record
