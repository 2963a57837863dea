// Limits how much CPU time the stack sampler takes, and when it follows waits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "record/pace.h"

namespace commlens::python {

/// Spaces the sampler's looks, so that they stay within a share of a core. For one thread.
class SamplerPace {
 public:
  static constexpr int64_t kPeriodNs = 10'000'000;

  /// Takes a look's time on a CPU, and how long the job's threads have waited for one meanwhile.
  void noteLook(int64_t cost_ns, int64_t job_waited_ns) {
    cost_ns_ += (static_cast<double>(cost_ns) - cost_ns_) / kLooksAveraged;
    // A look that took its core from the job has made the job wait for as long as it ran.
    const bool displaced = 2 * job_waited_ns > cost_ns;
    displacing_ += (static_cast<double>(displaced) - displacing_) / kDisplacementsAveraged;
  }

  /// The mean time between two looks, once the sampler is `age_ns` old.
  [[nodiscard]] double periodNs(int64_t age_ns) const {
    // A short run needs all its samples, and a long one has enough at any pace.
    const double lost_ns = age_ns > record::kShortRunNs ? displacing_ * cost_ns_ : 0;
    return std::max({double{kPeriodNs}, cost_ns_ / kCoreShare, lost_ns / kLostShare});
  }

 private:
  static constexpr double kCoreShare = 0.009;
  /// Of the job's time: a fifth of the 0.25% that all of recording may cost.
  static constexpr double kLostShare = 0.0005;
  static constexpr double kLooksAveraged = 64;
  /// Few, so that a job that has come to a stop is soon looked at often again.
  static constexpr double kDisplacementsAveraged = 8;

  double cost_ns_ = 0;
  double displacing_ = 0;  // the share of recent looks
};

/// Says when a process seems stuck enough for its waits to be worth following. For one thread.
///
/// That is while it launches no op and its main thread mostly sleeps. Since a background thread may
/// go on launching ops, it is also each time that the main thread's stay at one line has doubled.
class WaitPace {
 public:
  /// Sooner than any diagnosis, and longer than most steps go without an op.
  static constexpr int64_t kStillNs = 500'000'000;

  /// What one of the sampler's looks has found.
  struct Look {
    int64_t now_ns;
    uint64_t events;   // that the process has begun
    uint64_t stack;    // the hash of the main thread's
    int64_t awake_ns;  // on a CPU or waiting for one, of that thread since the last look
  };

  [[nodiscard]] bool isDue(const Look& look) {
    awake_ns_ += look.awake_ns;
    if (std::exchange(stack_, look.stack) != look.stack) {
      moved_ns_ = look.now_ns;
      stay_ns_ = kFirstStayNs;
    }
    const bool has_launched = std::exchange(events_, look.events) != look.events;
    const int64_t quiet_ns = look.now_ns - quiet_from_ns_;
    const bool has_slept = !has_launched && quiet_ns >= kStillNs && 2 * awake_ns_ < quiet_ns;
    if (has_launched || quiet_ns >= kStillNs) {
      quiet_from_ns_ = look.now_ns;
      awake_ns_ = 0;
    }
    if (look.now_ns < paid_ns_) {
      return false;
    }
    const bool has_stayed = look.awake_ns == 0 && look.now_ns - moved_ns_ >= stay_ns_;
    if (has_stayed) {
      stay_ns_ = 2 * (look.now_ns - moved_ns_);
    }
    return has_slept || has_stayed;
  }

  /// Takes the time on a CPU that following them took.
  void noteCost(int64_t now_ns, int64_t cost_ns) {
    paid_ns_ = now_ns + std::max(cost_ns * kPauseFactor, kStillNs / 2);
  }

 private:
  static constexpr int64_t kPauseFactor = 200;  // which keeps it to 0.5% of a core
  /// Longer than a main thread sleeps in a GPU's backward pass, and sooner than an op is stuck.
  static constexpr int64_t kFirstStayNs = 5'000'000'000;

  uint64_t events_ = 0;
  uint64_t stack_ = 0;
  int64_t quiet_from_ns_ = 0;
  int64_t awake_ns_ = 0;  // since then
  int64_t moved_ns_ = 0;
  int64_t stay_ns_ = kFirstStayNs;
  int64_t paid_ns_ = 0;
};

}  // namespace commlens::python
