#include "python/sampler_pace.h"

#include <gtest/gtest.h>

namespace commlens::python {
namespace {

constexpr int64_t kOldNs = 2 * record::kShortRunNs;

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
  EXPECT_NEAR(50'000 / crowded.periodNs(kOldNs), 0.0005, 1e-5);
  EXPECT_EQ(after(crowded, 50'000, 0).periodNs(kOldNs), SamplerPace::kPeriodNs);
}

TEST(SamplerPaceTest, TheJobLosesTheSameShareIfOnlySomeLooksTakeItsCore) {
  SamplerPace pace;
  double lost_ns = 0;
  double elapsed_ns = 0;
  for (int look = 0; look < 30'000; ++look) {
    const int64_t waited_ns = look % 3 == 0 ? 50'000 : 0;
    pace.noteLook(50'000, waited_ns);
    lost_ns += static_cast<double>(waited_ns);
    elapsed_ns += pace.periodNs(kOldNs);
  }
  EXPECT_NEAR(lost_ns / elapsed_ns, 0.0005, 1e-5);
}

constexpr int64_t kLookNs = SamplerPace::kPeriodNs;

/// How often waits are followed in a minute, in which `look_at` says what each look finds.
template <typename LookAt>
int followedInAMinute(const LookAt& look_at, int64_t cost_ns = 0) {
  WaitPace pace;
  int followed = 0;
  for (uint64_t look = 1; look <= 6000; ++look) {
    WaitPace::Look found = look_at(look);
    found.now_ns = static_cast<int64_t>(look) * kLookNs;
    if (pace.isDue(found)) {
      pace.noteCost(found.now_ns, cost_ns);
      ++followed;
    }
  }
  return followed;
}

TEST(WaitPaceTest, AJobThatLaunchesOpsOrComputesIsLeftAlone) {
  const auto launches = [](uint64_t look) {
    return WaitPace::Look{.events = look / 40, .stack = look / 20};
  };
  const auto computes = [](uint64_t /*look*/) { return WaitPace::Look{.awake_ns = kLookNs}; };
  const auto sleeps_in_backward = [](uint64_t look) {
    return WaitPace::Look{.events = look, .stack = look / 300};
  };
  EXPECT_EQ(followedInAMinute(launches), 0);
  EXPECT_EQ(followedInAMinute(sleeps_in_backward), 0);
  EXPECT_EQ(followedInAMinute(computes), 0);
}

TEST(WaitPaceTest, OneThatPollsIsFollowedWithinAShareOfACore) {
  const auto polls = [](uint64_t look) {
    return WaitPace::Look{.stack = look / 10, .awake_ns = kLookNs / 100};
  };
  EXPECT_EQ(followedInAMinute(polls), 120);
  EXPECT_EQ(followedInAMinute(polls, 50'000'000), 6);
}

TEST(WaitPaceTest, AMainThreadThatSleepsBesideOpsIsFollowedEverMoreRarely) {
  EXPECT_EQ(followedInAMinute([](uint64_t look) { return WaitPace::Look{.events = look}; }), 4);
}

}  // namespace
}  // namespace commlens::python
