#include "device/mark_watch.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "record/clock.h"

namespace commlens::device {
namespace {

constexpr int64_t kLeastPatienceNs = 100'000;
/// Behind a long kernel the looks thin out, and place its end to within this part of its length.
constexpr int64_t kLooksPerWait = 200;
/// The anchor may have the thread look closely for a twentieth of the time, and a second at once.
constexpr int64_t kAnchoringCost = 20;
constexpr int64_t kMostAnchoringDebtNs = kAnchoringCost * record::kNsPerSecond;

}  // namespace

void MarkWatch::add(Mark mark) {
  Queue& queue = streams_[mark->stream];
  queue.polled += static_cast<size_t>(mark->precision == Precision::kPolled);
  queue.timed += static_cast<size_t>(mark->timed());
  changed_ns_ = std::max(changed_ns_, mark->placed_by_ns);
  queue.marks.push_back(std::move(mark));
}

void MarkWatch::forgetUnused() {
  for (auto& [stream, queue] : std::exchange(streams_, {})) {
    for (Mark& mark : queue.marks) {
      if (mark.use_count() > 1) {
        add(std::move(mark));
      }
    }
  }
}

void MarkWatch::look() {
  for (auto& [stream, queue] : streams_) {
    look(queue);
  }
  std::erase_if(streams_, [](const auto& item) { return item.second.marks.empty(); });
}

void MarkWatch::look(Queue& queue) {
  const int64_t unreached_ns = queue.unreached_ns;
  const auto earliest = [&](const Mark& mark) {
    return std::max(mark->placed_from_ns, unreached_ns);
  };
  auto end = queue.marks.begin();
  for (; end != queue.marks.end(); ++end) {
    const int64_t asked_ns = record::nowNs();
    if (!gpu_.reached((*end)->event)) {
      queue.unreached_ns = asked_ns;
      break;
    }
    changed_ns_ = record::nowNs();
    if ((*end)->timed()) {
      anchor_.learn(*end, earliest(*end), changed_ns_);
    }
  }
  // A mark was reached no later than the one behind it.
  int64_t latest_ns = changed_ns_;
  for (const Mark& mark : std::ranges::subrange(queue.marks.begin(), end) | std::views::reverse) {
    if (mark->timed()) {
      anchor_.convert(*mark);
      --queue.timed;
    } else {
      mark->ns = std::max(latest_ns, mark->placed_from_ns);
      mark->late_ns = std::max<int64_t>(latest_ns - earliest(mark), 0);
      queue.polled -= static_cast<size_t>(mark->precision == Precision::kPolled);
    }
    latest_ns = mark->ns.value_or(latest_ns);
  }
  queue.marks.erase(queue.marks.begin(), end);
}

bool MarkWatch::wantsTimedMarksSoon(int64_t now_ns) const {
  return anchor_.isLoose(now_ns) && anchoring_until_ < now_ns + kMostAnchoringDebtNs;
}

int64_t MarkWatch::patienceNs(int64_t most_ns) {
  const int64_t now_ns = record::nowNs();
  const int64_t close_ns =
      std::min(std::max((now_ns - changed_ns_) / kLooksPerWait, kLeastPatienceNs), most_ns);
  const auto any = [&](size_t Queue::* count) {
    return std::ranges::any_of(streams_, [&](const auto& item) { return item.second.*count > 0; });
  };
  if (any(&Queue::polled)) {
    return close_ns;
  }
  if (any(&Queue::timed) && wantsTimedMarksSoon(now_ns)) {
    anchoring_until_ = std::max(anchoring_until_, now_ns) + (kAnchoringCost * kLeastPatienceNs);
    return close_ns;
  }
  return most_ns;
}

}  // namespace commlens::device
