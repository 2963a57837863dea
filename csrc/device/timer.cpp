#include "device/timer.h"

#include <algorithm>
#include <cstdlib>
#include <set>
#include <string>
#include <utility>

#include "process/fault.h"
#include "record/background.h"

namespace commlens::device {
namespace {

/// A stream that waits also holds up those that share its hardware queue. A job that has asked for
/// fewer queues than the default 8, as Megatron does, would lose its overlap to a shadow, and
/// to timing events too: the GPU drains a queue before it notes a time (pytorch/pytorch#143890).
bool hasQueuesToSpare() {
  const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");  // NOLINT(concurrency-mt-unsafe)
  return queues == nullptr || std::strtol(queues, nullptr, 10) >= 8;
}

}  // namespace

Timer::Timer(std::unique_ptr<Gpu> gpu, bool always_timed)
    : gpu_(std::move(gpu)),
      timed_(always_timed || hasQueuesToSpare()),
      marks_(*gpu_, timed_),
      shadows_left_(hasQueuesToSpare() ? kMaxShadows : 0),
      anchor_(*gpu_),
      thread_([this] { run(); }) {}

Timer::~Timer() {
  stop();
  thread_.join();
}

Mark Timer::markBehind(Event event, Communicator& communicator) {
  return communicator.withShadow(*gpu_, [&](Stream& shadow) -> Mark {
    if (shadow == nullptr) {
      if (shadows_left_ <= 0) {
        return nullptr;
      }
      --shadows_left_;
      shadow = gpu_->createStream();
    }
    gpu_->hold(shadow, event);
    return marks_.place(shadow);
  });
}

void Timer::follow(std::shared_ptr<TimedOp> timed_op) {
  post({.timed_op = std::move(timed_op), .is_new = true});
}

void Timer::addWait(std::shared_ptr<TimedOp> timed_op, Wait wait) {
  post({.timed_op = std::move(timed_op), .wait = std::move(wait)});
}

void Timer::addEnd(std::shared_ptr<TimedOp> timed_op, Mark end) {
  post({.timed_op = std::move(timed_op), .end = std::move(end)});
}

void Timer::addJoin(std::shared_ptr<TimedOp> timed_op, Mark join) {
  post({.timed_op = std::move(timed_op), .join = std::move(join)});
}

void Timer::drop(std::shared_ptr<TimedOp> timed_op) {
  post({.timed_op = std::move(timed_op), .drop = true});
}

/// It wakes nobody, which would be a system call in the job's thread.
void Timer::post(Message message) {
  if (!stopped_) {
    const std::scoped_lock lock(mutex_);
    inbox_.push_back(std::move(message));
  }
}

void Timer::settle() {
  std::unique_lock lock(mutex_);
  const uint64_t wanted = rounds_begun_ + 2;  // a timed op may be held over for one
  rounds_wanted_ = wanted;
  changed_.notify_all();
  changed_.wait_for(lock, kSettleLimit, [&] { return stopped_ || rounds_done_ >= wanted; });
}

void Timer::stop() {
  settle();
  std::unique_lock lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, kSettleLimit, [&] { return rounds_done_ == rounds_begun_; });
}

void Timer::run() {
  record::becomeBackgroundThread("commlens-gpu");
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait_for(lock, kPeriod, [&] { return stopped_ || rounds_wanted_ > rounds_done_; });
    if (stopped_) {
      return;
    }
    round_ = ++rounds_begun_;
    std::vector<Message> messages = std::exchange(inbox_, {});
    lock.unlock();

    try {
      std::ranges::for_each(messages, [&](Message& message) { receive(message); });
      observe();
      advance();
    } catch (const GpuFault& error) {
      const std::string reason = std::string("the GPU can't be asked about it: ") + error.what();
      std::ranges::for_each(timed_ops_, [&](const auto& timed_op) { timed_op->fail(reason); });
    } catch (const std::exception& error) {
      warnOnce("some operations were not timed", error.what());
      std::ranges::for_each(timed_ops_, [](const auto& timed_op) { timed_op->giveUp(); });
    }
    std::erase_if(timed_ops_, [](const auto& timed_op) { return timed_op->settled(); });
    std::erase_if(lanes_, [](const auto& item) { return item.second.communicator.expired(); });
    messages.clear();

    lock.lock();
    ++rounds_done_;
    changed_.notify_all();
  }
}

void Timer::receive(Message& message) {
  TimedOp& timed_op = *message.timed_op;
  const bool was_settled = timed_op.settled();
  timed_op.dropped |= message.drop;
  if (message.wait) {
    timed_op.wait = std::move(message.wait);
  }
  if (message.join) {
    timed_op.join = std::move(message.join);
  }
  if (message.end && !timed_op.ended()) {
    timed_op.end = std::move(message.end);
  }
  if (message.is_new || (was_settled && !timed_op.settled())) {
    timed_ops_.push_back(message.timed_op);
  }
}

/// Asks about no mark that is behind an unreached one: the job's threads need the driver too.
void Timer::observe() {
  if (timed_ops_.empty()) {
    return;
  }
  if (timed_) {
    anchor_.refresh();
  }
  std::map<Stream, int64_t> stuck_from_ns;
  const auto ask = [&](const Mark& mark) {
    if (!mark || mark->reached) {
      return;
    }
    int64_t& stuck_ns = stuck_from_ns.try_emplace(mark->stream, INT64_MAX).first->second;
    if (mark->placed_from_ns < stuck_ns) {
      mark->reached = gpu_->reached(mark->event);
      stuck_ns = mark->reached ? stuck_ns : mark->placed_by_ns;
    }
  };
  for (const auto& timed_op : timed_ops_) {
    ask(timed_op->ready);
    ask(timed_op->end);
    ask(timed_op->join);
    if (timed_op->wait) {
      ask(timed_op->wait->before);
      ask(timed_op->wait->after);
    }
  }
}

Timer::Lane& Timer::laneOf(const TimedOp& timed_op) {
  Lane& lane = lanes_[{timed_op.communicator.get(), timed_op.lane}];
  if (lane.communicator.expired()) {
    lane = {.communicator = timed_op.communicator};
  }
  return lane;
}

void Timer::advance() {
  std::set<const Communicator*> probed;
  for (const auto& timed_op : timed_ops_) {
    Communicator& communicator = *timed_op->communicator;
    if (probed.insert(&communicator).second) {
      communicator.probe();
    }
    if (communicator.failed()) {
      timed_op->fail(communicator.reason());
      continue;
    }
    if (!timed_) {
      timed_op->advanceUntimed();
      continue;
    }
    Lane& lane = laneOf(*timed_op);
    timed_op->advance(anchor_, lane.last_end_ns, lane.queued_in_round == round_);
    lane.last_end_ns = std::max(lane.last_end_ns, timed_op->exactEndNs().value_or(0));
    if (timed_op->end) {
      lane.queued_in_round = round_;
    }
  }
}

}  // namespace commlens::device
