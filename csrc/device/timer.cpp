#include "device/timer.h"

#include <algorithm>
#include <cstdlib>
#include <set>
#include <string>
#include <utility>

#include "record/background.h"

namespace commlens::device {
namespace {

/// A stream that waits also holds up those that share its hardware queue. A job that has asked for
/// fewer queues than the default 8, as Megatron does, would lose its overlap to a shadow.
bool hasQueuesToSpare() {
  const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");  // NOLINT(concurrency-mt-unsafe)
  return queues == nullptr || std::strtol(queues, nullptr, 10) >= 8;
}

}  // namespace

Timer::Timer(std::unique_ptr<Gpu> gpu)
    : gpu_(std::move(gpu)),
      marks_(*gpu_),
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

void Timer::follow(std::shared_ptr<Flight> flight) {
  post({.flight = std::move(flight)});
}

void Timer::addWait(std::shared_ptr<Flight> flight, Wait wait) {
  post({.flight = std::move(flight), .wait = std::move(wait)});
}

void Timer::drop(std::shared_ptr<Flight> flight) {
  post({.flight = std::move(flight), .drop = true});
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
  const uint64_t wanted = rounds_begun_ + 2;  // a flight may be held over for one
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
    } catch (const std::exception& error) {
      // A fault in any kernel spoils the whole context.
      const std::string reason = std::string("the GPU can't be asked about it: ") + error.what();
      std::ranges::for_each(flights_, [&](const auto& flight) { flight->fail(reason); });
    }
    std::erase_if(flights_, [](const auto& flight) { return flight->settled(); });
    std::erase_if(lanes_, [](const auto& item) { return item.second.communicator.expired(); });
    messages.clear();

    lock.lock();
    ++rounds_done_;
    changed_.notify_all();
  }
}

void Timer::receive(Message& message) {
  Flight& flight = *message.flight;
  if (message.drop) {
    flight.dropped = true;
    return;
  }
  if (!message.wait || flight.settled()) {
    flights_.push_back(message.flight);
  }
  flight.wait = std::move(message.wait);
}

/// Asks about no mark that is behind an unreached one: the job's threads need the driver too.
void Timer::observe() {
  if (flights_.empty()) {
    return;
  }
  anchor_.refresh();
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
  for (const auto& flight : flights_) {
    ask(flight->ready);
    ask(flight->end);
    if (flight->wait) {
      ask(flight->wait->before);
      ask(flight->wait->after);
    }
  }
}

Timer::Lane& Timer::laneOf(const Flight& flight) {
  Lane& lane = lanes_[{flight.communicator.get(), flight.lane}];
  if (lane.communicator.expired()) {
    lane = {.communicator = flight.communicator};
  }
  return lane;
}

void Timer::advance() {
  std::set<const Communicator*> probed;
  for (const auto& flight : flights_) {
    Communicator& communicator = *flight->communicator;
    if (probed.insert(&communicator).second) {
      communicator.probe();
    }
    if (communicator.failed()) {
      flight->fail(communicator.reason());
      continue;
    }
    Lane& lane = laneOf(*flight);
    flight->advance(anchor_, lane.last_end_ns, lane.queued_in_round == round_);
    lane.last_end_ns = std::max(lane.last_end_ns, flight->exactEndNs().value_or(0));
    if (flight->end) {
      lane.queued_in_round = round_;
    }
  }
}

}  // namespace commlens::device
