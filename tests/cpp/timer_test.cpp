// The timer against the emulated GPU, whose kernels end late, out of order or never.
#include "device/timer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <mutex>
#include <random>
#include <thread>

#include "../emulator/device.h"
#include "device/gpu_clock.h"
#include "record/clock.h"

namespace commlens::device {
namespace {

using record::Status;
using record::Timing;

constexpr int64_t kMs = 1'000'000;
constexpr double kRoundingNs = 1000;

/// How far off the host's clock a time may be on a busy machine.
constexpr double kClockErrorNs = 2 * kMs;

emulator::CommandPtr launchHeld(Stream stream, int64_t duration_ns,
                                const emulator::CommandPtr& behind = nullptr) {
  emulator::CommandPtr launched;
  emulator::launch(stream, [&] {
    return emulator::Kernel{.action = {.duration_ns = duration_ns, .held = true},
                            .order = std::make_shared<emulator::CommandPtr>(behind),
                            .on_launch = [&](const auto& command) { launched = command; }};
  });
  return launched;
}

/// An op on a stream of its own, and all that was reported of it.
class HeldOp {
 public:
  HeldOp(Timer& timer, const std::shared_ptr<Communicator>& communicator, int64_t duration_ns,
         const HeldOp* behind = nullptr) {
    const Stream stream = emulator::newStream();
    const auto timed_op = std::make_shared<TimedOp>();
    timed_op->communicator = communicator;
    timed_op->report = [seen = seen_](const record::Update& update) {
      const std::scoped_lock lock(seen->mutex);
      const std::optional<int64_t> start_ns = seen->update.start_ns;
      seen->update = update.status ? update : seen->update;
      seen->update.start_ns = start_ns ? start_ns : update.start_ns;
      seen->error = update.error;
    };
    // Held back until both events are there, as when the host is ahead of the GPU.
    const auto gate = launchHeld(stream, 0);
    timed_op->ready = timer.recordEvent(stream, StreamRole::kCompute);
    kernel = launchHeld(stream, duration_ns, behind != nullptr ? behind->kernel : nullptr);
    timed_op->end = timer.recordEvent(stream, StreamRole::kCompute);
    timer.follow(timed_op);
    emulator::release(gate);
  }

  void finish() const {
    emulator::release(kernel);
    emulator::awaitEnd(kernel);
  }
  [[nodiscard]] record::Update reported() const {
    const std::scoped_lock lock(seen_->mutex);
    record::Update update = seen_->update;
    update.error = seen_->error;
    return update;
  }
  [[nodiscard]] record::Update awaitEnd() const {
    while (!reported().status) {
      std::this_thread::sleep_for(Timer::kPeriod);
    }
    return reported();
  }
  void expectTrueTimes(double slack_ns = kRoundingNs) const {
    const record::Update update = awaitEnd();
    const emulator::Times times = emulator::timesOf(kernel);
    const int64_t duration_ns = times.end_ns.value_or(0) - times.start_ns.value_or(0);
    EXPECT_EQ(update.timing, Timing::kDevice);
    EXPECT_NEAR(update.start_ns.value_or(0) - times.start_ns.value_or(0), 0, kClockErrorNs);
    EXPECT_NEAR(update.end_ns.value_or(0) - update.start_ns.value_or(0), duration_ns,
                duration_ns < record::kNsPerSecond ? slack_ns : kClockErrorNs);
  }

  emulator::CommandPtr kernel;

 private:
  struct Seen {
    std::mutex mutex;
    record::Update update;
    std::string error;
  };
  std::shared_ptr<Seen> seen_ = std::make_shared<Seen>();
};

class TimerTest : public testing::Test {
 protected:
  /// As a job's first op does, this ties the clocks together however busy the machine is.
  void SetUp() override {
    const CudaEventPtr on_idle_stream = timer_.recordEvent(nullptr, StreamRole::kCompute);
    timer_.settle();
  }
  void TearDown() override { EXPECT_EQ(emulator::controls().broken_captures, 0); }

  static std::shared_ptr<Communicator> healthy() {
    return std::make_shared<Communicator>([] { return std::nullopt; });
  }

  static std::unique_ptr<Gpu> gpu() {
    // A queue for each stream, so that ops can end in any order.
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1024", 1);  // NOLINT(concurrency-mt-unsafe)
    emulator::controls().contexts = 1;
    return Gpu::open(0);
  }

  Timer timer_{gpu(), Level::kGroups, [] { return 0; }};
  std::shared_ptr<Communicator> communicator_ = healthy();
};

TEST_F(TimerTest, AGpuWithoutAContextGetsNone) {
  EXPECT_EQ(Gpu::open(1), nullptr);
}

TEST_F(TimerTest, AStuckOpHasAStartAndNoEndUntilItEnds) {
  const HeldOp op(timer_, communicator_, 3 * kMs);
  while (!op.reported().start_ns) {
    timer_.settle();
  }
  timer_.settle();
  EXPECT_EQ(op.reported().status, std::nullopt);
  op.finish();
  op.expectTrueTimes();
  EXPECT_EQ(emulator::controls().driver_queries_by_main_thread, 0);
}

TEST_F(TimerTest, AnOpThatNeverEndsHoldsUpNoOther) {
  const HeldOp never(timer_, communicator_, 0);
  const HeldOp other_group(timer_, healthy(), kMs);
  const HeldOp same_group(timer_, communicator_, kMs);
  for (const HeldOp* op : {&other_group, &same_group}) {
    op->finish();
    op->expectTrueTimes();
  }
  EXPECT_EQ(never.reported().status, std::nullopt);
}

TEST_F(TimerTest, AQueuedOpStartsWhenTheOneAheadEnds) {
  const HeldOp first(timer_, communicator_, 20 * kMs);
  const HeldOp second(timer_, communicator_, 5 * kMs, &first);
  timer_.settle();
  EXPECT_EQ(second.reported().start_ns, std::nullopt);
  emulator::release(second.kernel);
  first.finish();
  second.expectTrueTimes(kClockErrorNs);
  EXPECT_EQ(second.reported().start_ns, first.reported().end_ns);
}

TEST_F(TimerTest, AnEndThatFollowsAnErrorIsAFailure) {
  const auto timed_out = std::make_shared<std::atomic<bool>>(false);
  const auto failing = std::make_shared<Communicator>(
      [timed_out] { return *timed_out ? std::optional<std::string>("timed out") : std::nullopt; });
  const HeldOp op(timer_, failing, 0);
  *timed_out = true;
  op.finish();
  EXPECT_EQ(op.awaitEnd().status, Status::kFailed);
  EXPECT_EQ(op.reported().error, "timed out");
}

TEST_F(TimerTest, QueriesLeaveAnotherThreadsCaptureAlone) {
  const Stream capturing = emulator::newStream();
  emulator::beginCapture(capturing, emulator::kGlobal);
  EXPECT_FALSE(timer_.canRecordOn(capturing));
  const HeldOp op(timer_, communicator_, kMs);
  op.finish();
  op.expectTrueTimes();
  void* graph = nullptr;
  EXPECT_EQ(emulator::endCapture(capturing, &graph), 0);
}

TEST_F(TimerTest, CudaEventsAreBoundedAndReused) {
  const Stream stream = emulator::newStream();
  const int64_t before = emulator::controls().driver_events;
  for (int round = 0; round < 2; ++round) {
    std::vector<CudaEventPtr> events;
    while (CudaEventPtr event = timer_.recordEvent(stream, StreamRole::kCompute)) {
      events.push_back(std::move(event));
    }
    EXPECT_GE(events.size(), CudaEventPool::kMaxEvents - 1);  // GpuClock keeps one
    while (std::ranges::count_if(
               events, [](const CudaEventPtr& event) { return event.use_count() > 1; }) > 1) {
      timer_.settle();
    }
  }
  EXPECT_EQ(emulator::controls().driver_events - before, CudaEventPool::kMaxEvents - 1);
}

TEST_F(TimerTest, BoundsThatContradictEachOtherDoNotSetTheClockBackByAPoll) {
  const std::unique_ptr<Gpu> device = gpu();
  CudaEventPool pool(*device, true);
  device->attachThisThread();
  GpuClock clock;
  const CudaEventPtr first = pool.recordOn(nullptr, Precision::kTimed);
  const int64_t origin_ns = first->recorded_from_ns;
  ASSERT_TRUE(clock.read(*first));
  clock.observe(first, origin_ns, origin_ns + kMs);
  // Gives the error of an event that the host launched long before, and found within these bounds.
  const auto errorNs = [&](int64_t from_ns, int64_t by_ns) {
    const CudaEventPtr event = pool.recordOn(nullptr, Precision::kTimed);
    const int64_t true_ns = origin_ns + Gpu::elapsedNs(first->handle, event->handle).value_or(0);
    event->recorded_from_ns = true_ns - (100 * kMs);
    EXPECT_TRUE(clock.read(*event));
    clock.observe(event, true_ns + from_ns, true_ns + by_ns);
    clock.convert(*event);
    return event->ns.value_or(0) - true_ns;
  };
  EXPECT_NEAR(errorNs(kMs / 2, kMs), 0, kMs);  // a query missed it, though it had been reached
  EXPECT_NEAR(errorNs(-10 * kMs, kMs / 10), 0, kMs);
}

TEST_F(TimerTest, RecordingAnEventLeavesTheThreadInTheContextThatItHad) {
  for (void* context :
       {emulator::primaryContext(1), emulator::primaryContext(0), static_cast<void*>(nullptr)}) {
    emulator::currentContext() = context;
    EXPECT_NE(timer_.recordEvent(nullptr, StreamRole::kCompute), nullptr);
    EXPECT_EQ(emulator::currentContext(), context);
  }
}

TEST(SampleTest, StepsThatCouldLoseTheirOverlapAreUnderTwoInAThousand) {
  constexpr uint64_t kSteps = 1'000'000;
  uint64_t timed = 0;
  for (uint64_t step = 0; step < kSteps; ++step) {
    timed += static_cast<uint64_t>(precisionInStep(step) == Precision::kTimed);
  }
  EXPECT_LT(timed, kSteps / 500);
  EXPECT_GT(timed, kSteps / 1000);
}

TEST_F(TimerTest, ManyThreadsEndTheirOpsInAnyOrder) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (unsigned seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, seed] {
      std::vector<HeldOp> ops;
      ops.reserve(100);
      for (int64_t index = 0; index < 100; ++index) {
        ops.emplace_back(timer_, healthy(), index * 1000);
      }
      std::ranges::shuffle(ops, std::mt19937(seed));
      std::ranges::for_each(ops, &HeldOp::finish);
      for (const HeldOp& op : ops) {
        op.expectTrueTimes();
      }
    });
  }
}

}  // namespace
}  // namespace commlens::device
