#include "record/recent_steps.h"

#include <gtest/gtest.h>

namespace commlens::record {
namespace {

/// Idle, blocked, data, backward, forward, the optimizer, and other.
using PartsNs = std::array<int64_t, kParts>;

TEST(RecentStepsTest, TimeInSeveralPartsCountsOnce) {
  RecentSteps steps;
  steps.endStep({.number = 0, .host_ns = 100});
  steps.addPhase({.start_ns = 100, .end_ns = 110, .phase = Phase::kData});
  steps.addPhase({.start_ns = 100, .end_ns = 200, .thread = 7, .phase = Phase::kData});
  steps.addPhase({.start_ns = 120, .end_ns = 140, .phase = Phase::kForward});
  steps.addSpan(Part::kBlocked, 160, 180, /*on_stream=*/false);
  steps.addSpan(Part::kBlocked, 150, 170, /*on_stream=*/false);
  steps.addPhase({.start_ns = 140, .end_ns = 185, .phase = Phase::kBackward});
  steps.addPhase({.start_ns = 115, .end_ns = 200, .phase = Phase::kOptimizer});
  steps.endStep({.number = 1, .host_ns = 200});
  EXPECT_EQ(steps.sumOfLast(20).parts_ns, (PartsNs{0, 30, 10, 15, 20, 20, 5}));
}

TEST(RecentStepsTest, AHostThatRunsAheadCostsOnlyWhatItsGpuLoses) {
  RecentSteps steps;
  steps.endStep({.number = 0, .host_ns = 10, .device_ns = 100});
  steps.addSpan(Part::kBlocked, 30, 170, /*on_stream=*/false);
  steps.addSpan(Part::kBlocked, 181, 195, /*on_stream=*/false);  // the host is in the next step
  steps.addPhase({.start_ns = 10,
                  .end_ns = 20,
                  .device_start_ns = 100,
                  .device_end_ns = 150,
                  .phase = Phase::kForward});
  steps.addSpan(Part::kBlocked, 190, 200, /*on_stream=*/true);
  steps.endStep({.number = 1, .host_ns = 180, .device_ns = 200});
  EXPECT_EQ(steps.sumOfLast(1).parts_ns, (PartsNs{0, 30, 0, 0, 50, 0, 20}));
  steps.endStep({.number = 2, .host_ns = 196, .device_ns = 300});
  EXPECT_EQ(steps.sumOfLast(1).parts_ns, (PartsNs{0, 0, 0, 0, 0, 0, 100}));
}

TEST(RecentStepsTest, OnlyStepsWithBothEdgesAreMeasured) {
  RecentSteps steps;
  for (const int64_t number : {0, 1, 2, 64, 65}) {
    steps.endStep({.number = static_cast<uint64_t>(number), .host_ns = 10 * number});
  }
  EXPECT_EQ(steps.sumOfLast(20).steps, 1U);
  EXPECT_EQ(steps.sumOfLast(65).steps, 3U);
  EXPECT_EQ(steps.sumOfLast(65).parts_ns.back(), 30);
}

TEST(RecentStepsTest, ItForgetsOldStepsAndOneWithTooManyWaits) {
  RecentSteps steps;
  uint64_t number = 0;
  for (; number < 2 * RecentSteps::kMostSteps; ++number) {
    steps.endStep({.number = number, .host_ns = static_cast<int64_t>(number)});
  }
  for (int64_t ns = 10'000; ns < 80'000; ++ns) {
    steps.addSpan(Part::kBlocked, ns, ns + 1, /*on_stream=*/false);
  }
  steps.endStep({.number = number, .host_ns = 80'000});
  EXPECT_EQ(steps.sumOfLast(UINT64_MAX).parts_ns,
            (PartsNs{0, 0, 0, 0, 0, 0, RecentSteps::kMostSteps}));
}

}  // namespace
}  // namespace commlens::record
