#include "device/timer.h"

#include <algorithm>
#include <string>
#include <utility>

#include "process/fault.h"
#include "record/background.h"
#include "record/clock.h"
#include "record/hardware_queues.h"

namespace commlens::device {
namespace {

constexpr int64_t kPeriodNs = record::nanoseconds(Timer::kPeriod);
/// A thread that is due sooner than this is not worth a system call in the job's.
constexpr int64_t kMinSleepNs = 200'000;

}  // namespace

Timer::Timer(std::unique_ptr<Gpu> gpu, Level level, std::function<uint64_t()> step)
    : gpu_(std::move(gpu)),
      level_(level),
      step_(std::move(step)),
      queues_(record::hardwareQueues()),
      few_queues_(queues_ < record::kDefaultQueues),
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
bool Timer::isUrgent(const CudaEvent& event) const {
  return event.timed() ? wants_timed_ : event.precision == Precision::kPolled;
}

CudaEventPtr Timer::recordEvent(Stream stream, StreamRole role, Precision least) {
  const Precision precision = precisionFor(role);
  const bool timed = precision == Precision::kTimed;
  CudaEventPtr recorded =
      precision <= least ? (timed ? timed_events_ : untimed_events_).recordOn(stream, precision)
                         : nullptr;
  if (recorded && !stopped_) {
    std::unique_lock lock(mutex_);
    inbox_.events.push_back(recorded);
    if (!few_queues_ && streams_.insert(stream).second && streams_.size() > queues_) {
      few_queues_ = true;
    }
    if (isUrgent(*recorded) && std::exchange(sleeping_, false)) {
      lock.unlock();
      changed_.notify_all();
    }
  }
  return recorded;
}

void Timer::follow(std::shared_ptr<TimedOp> timed_op) {
  if (few_queues_ && !stopped_ && !(timed_op->blocking && timed_op->end)) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(overlapping_, [](const auto& item) { return item.second.expired(); });
    overlapping_[{timed_op->communicator.get(), timed_op->sequence_key}] = timed_op;
  }
  post({.timed_op = std::move(timed_op), .is_new = true});
}

void Timer::addWait(std::shared_ptr<TimedOp> timed_op, Wait wait) {
  post({.timed_op = std::move(timed_op), .wait = std::move(wait)});
}

void Timer::addJoin(std::shared_ptr<TimedOp> timed_op, CudaEventPtr join) {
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

void Timer::whenReached(CudaEventPtr event, std::function<void()> action) {
  if (!stopped_) {
    const std::scoped_lock lock(mutex_);
    inbox_.actions.push_back({.event = std::move(event), .call = std::move(action)});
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
  timed_events_.abandon();
  untimed_events_.abandon();
}

void Timer::run() {
  record::becomeBackgroundThread("commlens-gpu");
  contained([&] { gpu_->attachThisThread(); });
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
    const int64_t interval_ns = poller_.pollIntervalNs(report_at_ns - record::nowNs());
    lock.lock();
    working_ = false;
    rounds_done_ = rounds_begun_;
    changed_.notify_all();

    wants_timed_ = poller_.wantsTimedEventsSoon(now_ns);
    // An event that came meanwhile found nobody to wake.
    const bool missed = std::ranges::any_of(
        inbox_.events, [&](const CudaEventPtr& event) { return isUrgent(*event); });
    const bool sleeps = sleeping_ = interval_ns > kMinSleepNs && !missed;
    changed_.wait_for(lock, std::chrono::nanoseconds(sleeps ? interval_ns : kMinSleepNs / 2), [&] {
      return stopped_ || rounds_wanted_ > rounds_done_ || (sleeps && !sleeping_);
    });
    sleeping_ = false;
  }
}

void Timer::work(Inbox inbox, bool reports) {
  try {
    std::ranges::for_each(inbox.events,
                          [&](CudaEventPtr& event) { poller_.add(std::move(event)); });
    std::ranges::for_each(inbox.messages, [&](Message& message) { receive(message); });
    std::ranges::move(inbox.actions, std::back_inserter(actions_));
    poller_.poll();
    if (!reports) {
      return;
    }
    advance();
  } catch (const GpuFault& error) {
    const std::string reason = std::string("the GPU can't be asked about it: ") + error.what();
    std::ranges::for_each(timed_ops_, [&](const auto& timed_op) { timed_op->fail(reason); });
    abandonEvents();
  } catch (const std::exception& error) {
    warnOnce("some operations were not timed", error.what());
    std::ranges::for_each(timed_ops_, [](const auto& timed_op) { timed_op->giveUp(); });
    abandonEvents();
  }
  std::erase_if(timed_ops_, [](const auto& timed_op) { return timed_op->settled(); });
  std::erase_if(sequences_, [](const auto& item) { return item.second.communicator.expired(); });
}

void Timer::abandonEvents() {
  actOnAll();
  poller_.forgetUnused();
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

Timer::Sequence& Timer::sequenceOf(const TimedOp& timed_op) {
  Sequence& sequence = sequences_[{timed_op.communicator.get(), timed_op.sequence_key}];
  if (sequence.communicator.expired()) {
    sequence = {.communicator = timed_op.communicator};
  }
  return sequence;
}

void Timer::act(int64_t until_ns) {
  while (!actions_.empty() && actions_.front().event->ns &&
         actions_.front().event->recorded_by_ns < until_ns) {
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
    Sequence& sequence = sequenceOf(*timed_op);
    timed_op->advance(sequence.last_end, sequence.queued_in_round == round_);
    if (const auto& end = timed_op->endTime(); end && end->ns >= sequence.last_end.ns) {
      sequence.last_end = *end;
    }
    if (timed_op->end) {
      sequence.queued_in_round = round_;
    }
  }
  stopping_ ? actOnAll() : act(INT64_MAX);
}

}  // namespace commlens::device
