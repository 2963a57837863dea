// Limits how much CPU time the stack sampler takes.
#pragma once

#include <algorithm>
#include <cstdint>

namespace commlens::python {

/// Spaces the sampler's looks, so that they stay within a share of a core. For one thread.
class SamplerPace {
 public:
  static constexpr int64_t kPeriodNs = 10'000'000;
  /// A short run needs all its samples, and a long one has enough at any pace.
  static constexpr int64_t kEagerNs = 120'000'000'000;

  /// Takes a look's time on a CPU, and how long the job's threads have waited for one meanwhile.
  void noteLook(int64_t cost_ns, int64_t job_waited_ns) {
    cost_ns_ += (static_cast<double>(cost_ns) - cost_ns_) / kLooksAveraged;
    // A look that took its core from the job has made the job wait for as long as it ran.
    const bool displaced = 2 * job_waited_ns > cost_ns;
    displacing_ += (static_cast<double>(displaced) - displacing_) / kLooksAveraged;
  }

  /// The mean time between two looks, once the sampler is `age_ns` old.
  [[nodiscard]] double periodNs(int64_t age_ns) const {
    const bool yields = age_ns > kEagerNs && displacing_ > kMostlyDisplacing;
    return std::max<double>(kPeriodNs, cost_ns_ / (yields ? kBusyCoreShare : kSpareCoreShare));
  }

 private:
  static constexpr double kSpareCoreShare = 0.009;
  static constexpr double kBusyCoreShare = 0.002;  // all of which the step loses
  static constexpr double kMostlyDisplacing = 0.5;
  static constexpr double kLooksAveraged = 64;

  double cost_ns_ = 0;
  double displacing_ = 0;  // the share of recent looks
};

}  // namespace commlens::python
