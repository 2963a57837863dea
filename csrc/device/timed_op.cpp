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
/// More than a wait() takes on the host, unless it blocks there, as one with a timeout does.
constexpr int64_t kHostHeldNs = 1'000'000;
/// With loose events, only an op that lasts ten polls has a start that is worth giving.
constexpr int64_t kLongNs = 100'000'000;
/// A duration counts as measured, and not as a bound, if it is known to a twentieth.
constexpr int64_t kMeasuredParts = 20;

}  // namespace

bool Wait::heldStream() const {
  const int64_t since_before_ns = after->nsAfter(before.get()) - before->ns.value_or(0);
  const int64_t since_recorded_ns =
      after->ns.value_or(0) - after->clock_error_ns - after->recorded_by_ns;
  return std::min(since_before_ns, since_recorded_ns) - after->late_ns > kHeldNs;
}

void TimedOp::settlePossibleWait() {
  if (!possible_wait || (!possible_wait->before->ns && !ended_)) {
    return;
  }
  const bool passed = possible_wait->after->ns.has_value();
  if (!ended_ && (passed ? possible_wait->heldStream() : ++possible_wait->rounds_held == 2)) {
    possible_wait->rounds_held = 0;
    wait = std::exchange(possible_wait, std::nullopt);
  } else if (passed || ended_) {
    possible_wait.reset();
  }
}

void TimedOp::advance(Bound ahead, bool queued) {
  settlePossibleWait();
  if (!ended_) {
    advanceToEnd(ahead, queued);
  }
  reportHold(wait);
  reportHold(join);
  if (settled()) {
    ready.reset();
  }
}

void TimedOp::advanceToEnd(Bound ahead, bool queued) {
  if (dropped && !has_watchdog && !end && !wait && !possible_wait && finished_by_ns == 0) {
    giveUp();
    return;
  }
  if (!ready->ns) {
    return;
  }
  if (const std::optional<Bound> found = findEnd()) {
    // The op ahead may have ended just after it was asked about, so it gets one more round.
    if (!queued || std::exchange(overtook_, true)) {
      reportEnd(ahead, *found);
    }
  } else if (!start_ && hasDetail() && !queued) {
    reportStart(ahead);
  }
}

/// Whether its start and its waits are reported, and not only its end.
bool TimedOp::hasDetail() {
  if (has_detail_) {
    return true;
  }
  // Nobody can tell that an op is still running until an event stands behind it.
  const int64_t now_ns = record::nowNs();
  running_since_ns_ = end || wait ? running_since_ns_.value_or(now_ns) : now_ns;
  has_detail_ = ready->precision != Precision::kLoose || now_ns - *running_since_ns_ > kLongNs;
  if (has_detail_ && blocking) {
    report({.blocked_start_ns = ready->ns});
  }
  return has_detail_;
}

std::optional<Bound> TimedOp::findEnd() {
  const int64_t ready_ns = ready->ns.value_or(0);
  std::optional<Bound> found;
  if (end && end->ns) {
    found = {.ns = end->nsAfter(ready.get()), .late_ns = end->late_ns};
  } else if (const int64_t by_ns = finished_by_ns; by_ns != 0 && !end && !possible_wait) {
    found = {.ns = by_ns, .late_ns = by_ns - ready_ns};
  }
  if (!wait || !wait->after || !wait->before->ns || (found && end && end->timed())) {
    return found;
  }
  const CudaEvent& after = *wait->after;
  if (!after.ns) {
    // The wait may yet tell the end better, so it too gets one more round.
    return found && std::exchange(outwaited_, true) ? found : std::nullopt;
  }
  const int64_t after_ns = after.nsAfter(ready.get());
  if (found && found->ns < after_ns) {
    return found;
  }
  // The wait ended with the op only if the stream had to stop for it.
  if (wait->for_this_op && wait->heldStream()) {
    return Bound{.ns = after_ns, .late_ns = after.late_ns};
  }
  const int64_t earliest_ns = std::min(found ? found->earliestNs() : ready_ns, after_ns);
  return Bound{.ns = after_ns, .late_ns = std::max(after_ns - earliest_ns, kHeldNs + 1)};
}

/// Where it is in doubt, the start is the earliest that it can be, so the duration is a bound.
void TimedOp::reportStart(Bound ahead) {
  const int64_t ready_ns = ready->ns.value_or(0);
  const int64_t start_ns = std::max(ready_ns, ahead.earliestNs());
  start_ = {.ns = start_ns, .late_ns = std::max(ready->late_ns, ahead.ns - start_ns)};
  report(
      {.ready_ns = start_ns - ready_ns > kHeldNs ? ready->ns : std::nullopt, .start_ns = start_ns});
}

void TimedOp::reportEnd(Bound ahead, Bound found) {
  if (!start_ && hasDetail()) {
    reportStart(ahead.earliestNs() <= found.ns ? ahead : Bound{});
  }
  found.ns = std::max(found.ns, start_ ? start_->ns : ready->ns.value_or(0));
  end_ = found;
  const bool measured = start_ && ready->precision != Precision::kLoose &&
                        start_->late_ns + found.late_ns <= (found.ns - start_->ns) / kMeasuredParts;
  finish({.status = Status::kOk,
          .timing = measured ? Timing::kDevice : Timing::kObserved,
          .start_ns = start_ ? std::optional(start_->ns) : std::nullopt,
          .end_ns = found.ns,
          .blocked_end_ns = blocking && has_detail_ ? std::optional(found.ns) : std::nullopt});
}

void TimedOp::reportHold(std::optional<Wait>& hold) {
  if (!hold) {
    return;
  }
  const bool counts = hold->exposed && hold->before->ns && has_detail_ && !blocking;
  const int64_t from_ns = counts ? hold->before->nsAfter(ready.get()) : 0;
  if (!ended_) {
    if (counts && ++hold->rounds_held == 2) {
      report({.blocked_start_ns = from_ns});  // in case it never ends
    }
    return;
  }
  // A wait for an op that is over blocks nobody.
  const bool host_waited =
      hold->after && hold->after->recorded_from_ns - hold->before->recorded_by_ns > kHostHeldNs;
  if (counts && end_ &&
      (from_ns < (host_waited ? end_->ns : end_->earliestNs()) || hold->rounds_held >= 2)) {
    report({.blocked_start_ns = from_ns, .blocked_end_ns = std::max(from_ns, end_->ns)});
  }
  hold.reset();
}

void TimedOp::forgetWaits() {
  wait.reset();
  possible_wait.reset();
  join.reset();
}

void TimedOp::fail(std::string_view reason) {
  forgetWaits();
  if (!ended_) {
    finish({.status = Status::kFailed, .error = reason, .end_ns = record::nowNs()});
  }
  ready.reset();
}

void TimedOp::giveUp() {
  forgetWaits();
  if (!ended_) {
    finish({.status = Status::kOk, .timing = Timing::kLaunch});
  }
  ready.reset();
}

void TimedOp::finish(const record::Update& update) {
  report(update);
  end.reset();
  ended_ = true;
}

}  // namespace commlens::device
