#include "device/timer.h"

#include <algorithm>
#include <cstdlib>
#include <string>
#include <utility>

#include "process/fault.h"
#include "record/background.h"
#include "record/clock.h"

namespace commlens::device {
namespace {

constexpr int64_t kPeriodNs = std::chrono::nanoseconds(Timer::kPeriod).count();
/// A thread that is due sooner than this is not worth a system call in the job's.
constexpr int64_t kDozeNs = 200'000;

constexpr size_t kDefaultQueues = 8;

/// Megatron asks for one.
size_t hardwareQueues() {
  const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");  // NOLINT(concurrency-mt-unsafe)
  return queues != nullptr ? std::strtoul(queues, nullptr, 10) : kDefaultQueues;
}

}  // namespace

Timer::Timer(std::unique_ptr<Gpu> gpu, Level level, std::function<uint64_t()> step)
    : gpu_(std::move(gpu)),
      level_(level),
      step_(std::move(step)),
      queues_(hardwareQueues()),
      few_queues_(queues_ < kDefaultQueues),
      thread_([this] { run(); }) {}

Timer::~Timer() {
  stop();
  thread_.join();
}

Precision Timer::precisionFor(StreamRole role) {
  const bool few = hasFewQueues();
  if (!few && (role != StreamRole::kGroup || level_ >= Level::kGroups)) {
    return Precision::kTimed;
  }
  const Precision sampled = precisionInStep(step_());
  const bool is_harmless =
      sampled == Precision::kTimed && role == StreamRole::kCompute && !mayOverlapAnOp();
  return is_harmless ? sampled : std::max(sampled, Precision::kPolled);
}

bool Timer::mayOverlapAnOp() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(overlapping_, [](const auto& item) {
    const auto timed_op = item.second.lock();
    return timed_op && !timed_op->ended() && !timed_op->awaited;
  });
}

/// With the lock held.
bool Timer::isUrgent(const MarkState& mark) const {
  return mark.timed() ? wants_timed_ : mark.precision == Precision::kPolled;
}

Mark Timer::mark(Stream stream, StreamRole role, Precision least) {
  const Precision precision = precisionFor(role);
  const bool timed = precision == Precision::kTimed;
  Mark placed =
      precision <= least ? (timed ? timed_marks_ : plain_marks_).place(stream, precision) : nullptr;
  if (placed && !stopped_) {
    std::unique_lock lock(mutex_);
    inbox_.marks.push_back(placed);
    if (!few_queues_ && streams_.insert(stream).second && streams_.size() > queues_) {
      few_queues_ = true;
    }
    if (isUrgent(*placed) && std::exchange(dozing_, false)) {
      lock.unlock();
      changed_.notify_all();
    }
  }
  return placed;
}

void Timer::follow(std::shared_ptr<TimedOp> timed_op) {
  if (few_queues_ && !stopped_ && !(timed_op->blocking && timed_op->end)) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(overlapping_, [](const auto& item) { return item.second.expired(); });
    overlapping_[{timed_op->communicator.get(), timed_op->lane}] = timed_op;
  }
  post({.timed_op = std::move(timed_op), .is_new = true});
}

void Timer::addWait(std::shared_ptr<TimedOp> timed_op, Wait wait) {
  post({.timed_op = std::move(timed_op), .wait = std::move(wait)});
}

void Timer::addJoin(std::shared_ptr<TimedOp> timed_op, Mark join) {
  if (join) {
    post({.timed_op = std::move(timed_op), .join = Wait{.before = std::move(join)}});
  }
}

void Timer::drop(std::shared_ptr<TimedOp> timed_op) {
  post({.timed_op = std::move(timed_op), .drop = true});
}

/// It wakes nobody, which would be a system call in the job's thread.
void Timer::post(Message message) {
  if (!stopped_) {
    const std::scoped_lock lock(mutex_);
    inbox_.messages.push_back(std::move(message));
  }
}

void Timer::whenReached(Mark mark, std::function<void()> action) {
  if (!stopped_) {
    const std::scoped_lock lock(mutex_);
    inbox_.actions.push_back({.mark = std::move(mark), .call = std::move(action)});
  }
}

void Timer::settle() {
  std::unique_lock lock(mutex_);
  const uint64_t wanted = rounds_begun_ + 3;  // a timed op may be held over for two
  rounds_wanted_ = wanted;
  changed_.notify_all();
  changed_.wait_for(lock, kSettleLimit, [&] { return stopped_ || rounds_done_ >= wanted; });
}

void Timer::stop() {
  stopping_ = true;
  settle();
  std::unique_lock lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, kSettleLimit, [&] { return !working_; });
}

void Timer::abandon() {
  stopped_ = true;
  timed_marks_.abandon();
  plain_marks_.abandon();
}

void Timer::run() {
  record::becomeBackgroundThread("commlens-gpu");
  int64_t report_at_ns = 0;
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    const int64_t now_ns = record::nowNs();
    const bool reports = now_ns >= report_at_ns || rounds_wanted_ > rounds_done_;
    if (reports) {
      round_ = ++rounds_begun_;
      report_at_ns = now_ns + kPeriodNs;
    }
    Inbox inbox = std::exchange(inbox_, {});
    working_ = true;
    lock.unlock();
    work(std::move(inbox), reports);
    const int64_t patience_ns = watch_.patienceNs(report_at_ns - record::nowNs());
    lock.lock();
    working_ = false;
    rounds_done_ = rounds_begun_;
    changed_.notify_all();

    wants_timed_ = watch_.wantsTimedMarksSoon(now_ns);
    // A mark that came meanwhile found nobody to wake.
    const bool missed =
        std::ranges::any_of(inbox_.marks, [&](const Mark& mark) { return isUrgent(*mark); });
    const bool dozes = dozing_ = patience_ns > kDozeNs && !missed;
    changed_.wait_for(lock, std::chrono::nanoseconds(dozes ? patience_ns : kDozeNs / 2), [&] {
      return stopped_ || rounds_wanted_ > rounds_done_ || (dozes && !dozing_);
    });
    dozing_ = false;
  }
}

void Timer::work(Inbox inbox, bool reports) {
  try {
    std::ranges::for_each(inbox.marks, [&](Mark& mark) { watch_.add(std::move(mark)); });
    std::ranges::for_each(inbox.messages, [&](Message& message) { receive(message); });
    std::ranges::move(inbox.actions, std::back_inserter(actions_));
    watch_.look();
    if (!reports) {
      return;
    }
    advance();
  } catch (const GpuFault& error) {
    const std::string reason = std::string("the GPU can't be asked about it: ") + error.what();
    std::ranges::for_each(timed_ops_, [&](const auto& timed_op) { timed_op->fail(reason); });
    loseMarks();
  } catch (const std::exception& error) {
    warnOnce("some operations were not timed", error.what());
    std::ranges::for_each(timed_ops_, [](const auto& timed_op) { timed_op->giveUp(); });
    loseMarks();
  }
  std::erase_if(timed_ops_, [](const auto& timed_op) { return timed_op->settled(); });
  std::erase_if(lanes_, [](const auto& item) { return item.second.communicator.expired(); });
}

void Timer::loseMarks() {
  actOnAll();
  watch_.forgetUnused();
}

void Timer::actOnAll() {
  for (const Action& action : std::exchange(actions_, {})) {
    contained(action.call);
  }
}

void Timer::receive(Message& message) {
  TimedOp& timed_op = *message.timed_op;
  const bool was_settled = timed_op.settled();
  timed_op.dropped |= message.drop;
  // The first wait stands.
  if (message.wait && !timed_op.wait) {
    (message.wait->is_certain ? timed_op.wait : timed_op.possible_wait) = std::move(message.wait);
  }
  if (message.join) {
    timed_op.join = std::move(message.join);
  }
  if (message.is_new || (was_settled && !timed_op.settled())) {
    timed_ops_.push_back(message.timed_op);
  }
}

Timer::Lane& Timer::laneOf(const TimedOp& timed_op) {
  Lane& lane = lanes_[{timed_op.communicator.get(), timed_op.lane}];
  if (lane.communicator.expired()) {
    lane = {.communicator = timed_op.communicator};
  }
  return lane;
}

void Timer::act(int64_t until_ns) {
  while (!actions_.empty() && actions_.front().mark->ns &&
         actions_.front().mark->placed_by_ns < until_ns) {
    contained(actions_.front().call);
    actions_.pop_front();
  }
}

void Timer::advance() {
  std::set<const Communicator*> probed;
  for (const auto& timed_op : timed_ops_) {
    act(timed_op->launch_ns);
    Communicator& communicator = *timed_op->communicator;
    if (probed.insert(&communicator).second) {
      communicator.probe();
    }
    if (communicator.failed()) {
      timed_op->fail(communicator.reason());
      continue;
    }
    timed_op->has_watchdog &= !stopping_;
    Lane& lane = laneOf(*timed_op);
    timed_op->advance(lane.last_end, lane.queued_in_round == round_);
    if (const auto& end = timed_op->endTime(); end && end->ns >= lane.last_end.ns) {
      lane.last_end = *end;
    }
    if (timed_op->end) {
      lane.queued_in_round = round_;
    }
  }
  stopping_ ? actOnAll() : act(INT64_MAX);
}

}  // namespace commlens::device
