#include "device/cuda_event_poller.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "record/clock.h"

namespace commlens::device {
namespace {

constexpr int64_t kMinPollIntervalNs = 100'000;
/// Behind a long kernel the polls thin out, and place its end to within this part of its length.
constexpr int64_t kPollsPerWait = 200;
/// To sync the clock, the thread may poll fast for a twentieth of the time, and a second at once.
constexpr int64_t kClockSyncCost = 20;
constexpr int64_t kMaxClockSyncDebtNs = kClockSyncCost * record::kNsPerSecond;

}  // namespace

void CudaEventPoller::add(CudaEventPtr event) {
  Queue& queue = streams_[event->stream];
  queue.polled += static_cast<size_t>(event->precision == Precision::kPolled);
  queue.timed += static_cast<size_t>(event->timed());
  changed_ns_ = std::max(changed_ns_, event->recorded_by_ns);
  queue.events.push_back(std::move(event));
}

void CudaEventPoller::forgetUnused() {
  for (auto& [stream, queue] : std::exchange(streams_, {})) {
    for (CudaEventPtr& event : queue.events) {
      if (event.use_count() > 1) {
        add(std::move(event));
      }
    }
  }
}

void CudaEventPoller::poll() {
  for (auto& [stream, queue] : streams_) {
    poll(queue);
  }
  std::erase_if(streams_, [](const auto& item) { return item.second.events.empty(); });
}

void CudaEventPoller::poll(Queue& queue) {
  const int64_t unreached_ns = queue.unreached_ns;
  const auto earliest = [&](const CudaEventPtr& event) {
    return std::max(event->recorded_from_ns, unreached_ns);
  };
  auto end = queue.events.begin();
  for (int64_t asked_ns = record::nowNs(); end != queue.events.end(); ++end) {
    CudaEvent& event = **end;
    if (!(event.timed() ? clock_.read(event) : Gpu::reached(event.handle))) {
      queue.unreached_ns = asked_ns;
      break;
    }
    asked_ns = changed_ns_ = record::nowNs();
    if (event.timed()) {
      clock_.observe(*end, earliest(*end), changed_ns_);
    }
  }
  // An event was reached no later than the one behind it.
  int64_t latest_ns = changed_ns_;
  for (const CudaEventPtr& event :
       std::ranges::subrange(queue.events.begin(), end) | std::views::reverse) {
    if (event->timed()) {
      clock_.convert(*event);
      --queue.timed;
    } else {
      event->ns = std::max(latest_ns, event->recorded_from_ns);
      event->late_ns = std::max<int64_t>(latest_ns - earliest(event), 0);
      queue.polled -= static_cast<size_t>(event->precision == Precision::kPolled);
    }
    latest_ns = event->ns.value_or(latest_ns);
  }
  queue.events.erase(queue.events.begin(), end);
}

bool CudaEventPoller::wantsTimedEventsSoon(int64_t now_ns) const {
  return clock_.needsSync(now_ns) && syncing_until_ns_ < now_ns + kMaxClockSyncDebtNs;
}

int64_t CudaEventPoller::pollIntervalNs(int64_t most_ns) {
  const int64_t now_ns = record::nowNs();
  const int64_t close_ns =
      std::min(std::max((now_ns - changed_ns_) / kPollsPerWait, kMinPollIntervalNs), most_ns);
  const auto any = [&](size_t Queue::* count) {
    return std::ranges::any_of(streams_, [&](const auto& item) { return item.second.*count > 0; });
  };
  if (any(&Queue::polled)) {
    return close_ns;
  }
  if (any(&Queue::timed) && wantsTimedEventsSoon(now_ns)) {
    syncing_until_ns_ = std::max(syncing_until_ns_, now_ns) + (kClockSyncCost * kMinPollIntervalNs);
    return close_ns;
  }
  return most_ns;
}

}  // namespace commlens::device
