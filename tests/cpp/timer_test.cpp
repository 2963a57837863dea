// The timer against a simulated GPU, whose kernels end late, out of order or never.
#include "device/timer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <mutex>
#include <random>
#include <thread>

#include "../simulation/gpu.h"

namespace commlens::device {
namespace {

using record::Status;
using record::Timing;

constexpr int64_t kMs = 1'000'000;
constexpr double kRoundingNs = 1000;

/// An op on a stream of its own, and all that was reported of it.
class HeldOp {
 public:
  HeldOp(Timer& timer, const std::shared_ptr<Communicator>& communicator, int64_t duration_ns,
         const HeldOp* behind = nullptr) {
    const Stream stream = simulation::newStream();
    const auto timed_op = std::make_shared<TimedOp>();
    timed_op->communicator = communicator;
    timed_op->report = [seen = seen_](const record::Update& update) {
      const std::scoped_lock lock(seen->mutex);
      const std::optional<int64_t> start_ns = seen->update.start_ns;
      seen->update = update.status ? update : seen->update;
      seen->update.start_ns = start_ns ? start_ns : update.start_ns;
      seen->error = update.error;
    };
    // Held back until both marks are there, as when the host is ahead of the GPU.
    const auto gate = simulation::launch(stream, 0, true);
    timed_op->ready = timer.mark(stream);
    kernel =
        simulation::launch(stream, duration_ns, true, behind != nullptr ? behind->kernel : nullptr);
    timed_op->end = timer.mark(stream);
    timer.follow(timed_op);
    simulation::release(gate);
  }

  void finish() const {
    simulation::release(kernel);
    while (!simulation::endNs(kernel)) {
      std::this_thread::yield();
    }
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
    const int64_t start_ns = simulation::startNs(kernel).value_or(0);
    const int64_t duration_ns = simulation::endNs(kernel).value_or(0) - start_ns;
    EXPECT_EQ(update.timing, Timing::kDevice);
    EXPECT_NEAR(update.start_ns.value_or(0) - start_ns, 0, Anchor::kMaxErrorNs);
    EXPECT_NEAR(update.end_ns.value_or(0) - update.start_ns.value_or(0), duration_ns,
                duration_ns < 100 * kMs ? slack_ns : kTwoAnchorsNs);
  }

  static constexpr double kTwoAnchorsNs = 2 * Anchor::kMaxErrorNs;
  simulation::CommandPtr kernel;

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
  void TearDown() override { EXPECT_EQ(simulation::counts().violations, 0); }

  static std::shared_ptr<Communicator> sound() {
    return std::make_shared<Communicator>([] { return std::nullopt; });
  }

  Timer timer_{Gpu::open(0)};
  std::shared_ptr<Communicator> communicator_ = sound();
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
  EXPECT_EQ(simulation::counts().queries_by_main_thread, 0);
}

TEST_F(TimerTest, AnOpThatNeverEndsHoldsUpNoOther) {
  const HeldOp never(timer_, communicator_, 0);
  const HeldOp other_group(timer_, sound(), kMs);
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
  simulation::release(second.kernel);
  first.finish();
  second.expectTrueTimes(HeldOp::kTwoAnchorsNs);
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
  const Stream capturing = simulation::newStream();
  simulation::setCapturing(capturing, true);
  EXPECT_FALSE(timer_.canMark(capturing));
  const HeldOp op(timer_, communicator_, kMs);
  op.finish();
  op.expectTrueTimes();
  simulation::setCapturing(capturing, false);
}

TEST_F(TimerTest, MarksAreBoundedAndReused) {
  const Stream stream = simulation::newStream();
  const int64_t before = simulation::counts().events;
  for (int round = 0; round < 2; ++round) {
    std::vector<Mark> marks;
    while (Mark mark = timer_.mark(stream)) {
      marks.push_back(std::move(mark));
    }
    EXPECT_EQ(marks.size(), MarkPool::kMaxMarks);
  }
  EXPECT_EQ(simulation::counts().events - before, MarkPool::kMaxMarks);
}

TEST_F(TimerTest, ManyThreadsEndTheirOpsInAnyOrder) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (unsigned seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, seed] {
      std::vector<HeldOp> ops;
      ops.reserve(100);
      for (int64_t index = 0; index < 100; ++index) {
        ops.emplace_back(timer_, sound(), index * 1000);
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
