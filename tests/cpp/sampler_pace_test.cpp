#include "python/sampler_pace.h"

#include <gtest/gtest.h>

namespace commlens::python {
namespace {

constexpr int64_t kOldNs = 2 * SamplerPace::kEagerNs;

SamplerPace after(SamplerPace pace, int64_t cost_ns, int64_t job_waited_ns) {
  for (int looks = 0; looks < 1000; ++looks) {
    pace.noteLook(cost_ns, job_waited_ns);
  }
  return pace;
}

TEST(SamplerPaceTest, CostlyLooksGetRarer) {
  EXPECT_EQ(after({}, 50'000, 0).periodNs(kOldNs), SamplerPace::kPeriodNs);
  EXPECT_NEAR(900'000 / after({}, 900'000, 0).periodNs(kOldNs), 0.009, 1e-5);
}

TEST(SamplerPaceTest, InALongRunItYieldsWhileTheJobHasNoCoreToSpare) {
  const SamplerPace crowded = after({}, 50'000, 50'000);
  EXPECT_EQ(crowded.periodNs(0), SamplerPace::kPeriodNs);
  EXPECT_NEAR(50'000 / crowded.periodNs(kOldNs), 0.002, 1e-5);
  EXPECT_EQ(after(crowded, 50'000, 0).periodNs(kOldNs), SamplerPace::kPeriodNs);
}

}  // namespace
}  // namespace commlens::python
