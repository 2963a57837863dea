#include "device/timed_op.h"

#include <algorithm>
#include <utility>

#include "record/clock.h"

namespace commlens::device {
namespace {

using record::Status;
using record::Timing;

/// More than a stream takes to pass a wait that is already satisfied.
constexpr int64_t kHeldNs = 30'000;
constexpr int64_t kAnchorPatienceNs = 2 * record::kNsPerSecond;
/// Without timing events, only an op that lasts ten looks has a start that is worth giving.
constexpr int64_t kLongNs = 100'000'000;
constexpr record::Update kOnlyLaunched = {.status = Status::kOk, .timing = Timing::kLaunch};

}  // namespace

const MarkState* TimedOp::closingMark() const {
  if (end) {
    return end.get();
  }
  return wait ? wait->after.get() : nullptr;
}

void TimedOp::advance(const Anchor& anchor, int64_t ahead_end_ns, bool queued) {
  if (!ended_ && closingMark() == nullptr && dropped) {
    finish(kOnlyLaunched);
  } else if (!anchor.usable()) {
    awaitAnchor();
  } else if (!ended_ && ready->reached) {
    if (!ready_ns_) {
      ready_ns_ = anchor.hostNs(*ready);
      report({.blocked_start_ns = blocking ? ready_ns_ : std::nullopt});
    }
    if (closingMark() != nullptr && closingMark()->reached) {
      // The op ahead may have ended just after it was asked about, so it gets one more round.
      if (!queued || std::exchange(overtook_, true)) {
        reportEnd(anchor, ahead_end_ns);
      }
    } else if (!start_ns_ && !queued) {
      reportStart(std::max(ready_ns_.value_or(0), ahead_end_ns));
    }
  }
  if (anchor.usable()) {
    reportWait(anchor);
    reportJoin(anchor);
  }
}

void TimedOp::advanceUntimed() {
  const int64_t now_ns = record::nowNs();
  if (!ended_ && closingMark() == nullptr && dropped) {
    finish(kOnlyLaunched);
  } else if (!ended_ && closingMark() != nullptr && closingMark()->reached) {
    const bool blocked = start_ns_ && seen_blocked_ns_;
    finish({.status = Status::kOk,
            .timing = Timing::kObserved,
            .end_ns = now_ns,
            .blocked_start_ns = blocked ? seen_blocked_ns_ : std::nullopt,
            .blocked_end_ns = blocked ? std::optional(now_ns) : std::nullopt});
  } else if (!ended_ && ready->reached) {
    ready_ns_ = ready_ns_.value_or(now_ns);
    if (blocking || (join && join->reached) || (wait && wait->exposed && wait->before->reached)) {
      seen_blocked_ns_ = seen_blocked_ns_.value_or(now_ns);
    }
    // Nobody can tell that an op is still running until a mark stands behind it.
    unplaced_since_ns_ = closingMark() == nullptr ? now_ns : unplaced_since_ns_.value_or(now_ns);
    if (now_ns - *unplaced_since_ns_ > kLongNs) {
      start_ns_ = ready_ns_;
      report({.start_ns = start_ns_, .blocked_start_ns = seen_blocked_ns_});
    }
  }
  if (ended_) {
    wait.reset();
    join.reset();
  }
}

void TimedOp::reportStart(int64_t start_ns) {
  start_ns_ = start_ns;
  const bool queued = start_ns - ready_ns_.value_or(start_ns) > kHeldNs;
  report({.ready_ns = queued ? ready_ns_ : std::nullopt, .start_ns = start_ns_});
}

/// A GPU that is too busy to take an anchor must not make finished ops look stuck.
void TimedOp::awaitAnchor() {
  if (ended_ || closingMark() == nullptr || !closingMark()->reached) {
    return;
  }
  unplaced_since_ns_ = unplaced_since_ns_.value_or(record::nowNs());
  if (record::nowNs() - *unplaced_since_ns_ > kAnchorPatienceNs) {
    giveUp();
  }
}

void TimedOp::reportEnd(const Anchor& anchor, int64_t ahead_end_ns) {
  const int64_t ready_ns = ready_ns_.value_or(0);
  const MarkState& closing = *closingMark();
  const int64_t end_ns = std::max(anchor.hostNs(closing, *ready, ready_ns), ready_ns);
  if (!start_ns_) {
    reportStart(ahead_end_ns <= end_ns ? std::max(ready_ns, ahead_end_ns) : ready_ns);
  }
  end_ns_ = std::max(end_ns, start_ns_.value_or(0));
  record::Update update{
      .status = Status::kOk, .timing = Timing::kDevice, .start_ns = start_ns_, .end_ns = end_ns_};
  if (blocking) {
    update.blocked_end_ns = update.end_ns;
    wait.reset();
  } else if (!end && wait) {
    // The wait ended with the op only if the stream had to stop for it.
    const int64_t from_ns = anchor.hostNs(*wait->before, *ready, ready_ns);
    if (wait->exposed) {
      update.blocked_start_ns = from_ns;
      update.blocked_end_ns = update.end_ns;
    }
    const int64_t unheld_ns = std::max(from_ns, closing.placed_by_ns + anchor.errorNs());
    update.timing = end_ns - unheld_ns > kHeldNs ? Timing::kDevice : Timing::kObserved;
    wait.reset();
  }
  if (update.timing == Timing::kDevice) {
    exact_end_ns_ = update.end_ns;
  }
  finish(update);
}

void TimedOp::reportWait(const Anchor& anchor) {
  if (wait && !wait->exposed && ended_) {
    wait.reset();
  }
  if (!wait || !wait->exposed || !wait->before->reached) {
    return;
  }
  if (ended_ && wait->after->reached) {
    // A wait for an op that is over blocks nobody.
    const int64_t from_ns = anchor.hostNs(*wait->before);
    if (exact_end_ns_ && (from_ns < *exact_end_ns_ || wait->rounds_held >= 2)) {
      const int64_t to_ns = anchor.hostNs(*wait->after, *wait->before, from_ns);
      report({.blocked_start_ns = from_ns, .blocked_end_ns = std::max(to_ns, *exact_end_ns_)});
    }
    wait.reset();
  } else if (!ended_ && ++wait->rounds_held == 2) {
    report({.blocked_start_ns = anchor.hostNs(*wait->before)});  // in case it never ends
  }
}

void TimedOp::reportJoin(const Anchor& anchor) {
  if (!join || !join->reached) {
    return;
  }
  if (ended_) {
    const int64_t from_ns = anchor.hostNs(*join);
    if (end_ns_ && ((exact_end_ns_ && from_ns < *exact_end_ns_) || rounds_joined_ >= 2)) {
      report({.blocked_start_ns = from_ns, .blocked_end_ns = std::max(from_ns, *end_ns_)});
    }
    join.reset();
  } else if (++rounds_joined_ == 2) {
    report({.blocked_start_ns = anchor.hostNs(*join)});  // in case it never ends
  }
}

void TimedOp::fail(std::string_view reason) {
  wait.reset();
  join.reset();
  if (!ended_) {
    finish({.status = Status::kFailed, .error = reason, .end_ns = record::nowNs()});
  }
}

void TimedOp::giveUp() {
  wait.reset();
  join.reset();
  if (!ended_) {
    finish(kOnlyLaunched);
  }
}

void TimedOp::finish(const record::Update& update) {
  report(update);
  ready.reset();
  end.reset();
  ended_ = true;
}

}  // namespace commlens::device
