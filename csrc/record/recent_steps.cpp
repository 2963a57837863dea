#include "record/recent_steps.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace commlens::record {
namespace {

// Far more waits and phases than a step has. It bounds the memory of a job that stops stepping.
constexpr size_t kMostSpansInStep = 65'536;

// By Phase.
constexpr std::array kPartOfPhase = {Part::kData, Part::kForward, Part::kBackward,
                                     Part::kOptimizer};

}  // namespace

[[gnu::noinline]] void RecentSteps::addSpan(Part part, int64_t from_ns, int64_t to_ns,
                                            bool on_stream) {
  // A loop that polls for work extends one idle time again and again.
  if (!spans_.empty() && spans_.back().part == part && spans_.back().from_ns == from_ns) {
    spans_.back().to_ns = std::max(spans_.back().to_ns, to_ns);
  } else if (hasRoom()) {
    spans_.push_back({.from_ns = from_ns, .to_ns = to_ns, .part = part, .on_stream = on_stream});
  }
}

void RecentSteps::addPhase(const PhaseBody& phase) {
  if (hasRoom()) {
    phases_.push_back(phase);
  }
}

/// Nothing is kept before the first edge, or of a step that has overflowed.
bool RecentSteps::hasRoom() {
  if (spans_.size() + phases_.size() >= kMostSpansInStep) {
    start_.reset();
    spans_.clear();
    phases_.clear();
  }
  return isInStep();
}

void RecentSteps::endStep(const StepEdge& edge) {
  const std::optional<StepEdge> start = std::exchange(start_, edge);
  if (start && start->is_marked != edge.is_marked) {
    const std::scoped_lock lock(mutex_);
    steps_.clear();
  } else if (start && start->number + 1 == edge.number &&
             start->device_ns.has_value() == edge.device_ns.has_value()) {
    addStep(*start, edge);
  }
  // A host that runs ahead has already added some of the next steps'.
  std::erase_if(spans_, [&](const Span& span) {
    return span.to_ns <= (span.on_stream ? edge.device_ns.value_or(edge.host_ns) : edge.host_ns);
  });
  std::erase_if(phases_, [&](const PhaseBody& phase) { return phase.end_ns <= edge.host_ns; });
}

/// Fills `of_step_` with the phases and spans, on the clock by which the step is measured.
void RecentSteps::collectSpans(const StepEdge& end) {
  of_step_.clear();
  std::vector<std::pair<int64_t, int64_t>> reached;  // by the host, and then by its stream
  for (const PhaseBody& phase : phases_) {
    // A thread that prefetches batches holds no step up.
    if (phase.phase == Phase::kData && phase.thread != end.thread) {
      continue;
    }
    const Part part = kPartOfPhase[static_cast<size_t>(phase.phase)];
    if (!end.device_ns) {
      of_step_.push_back({.from_ns = phase.start_ns, .to_ns = phase.end_ns, .part = part});
    } else if (phase.device_end_ns != 0) {
      of_step_.push_back(
          {.from_ns = phase.device_start_ns, .to_ns = phase.device_end_ns, .part = part});
      reached.emplace_back(phase.start_ns, phase.device_start_ns);
      reached.emplace_back(phase.end_ns, phase.device_end_ns);
    }
  }
  std::ranges::sort(reached);
  for (Span span : spans_) {
    if (!span.on_stream && span.from_ns >= end.host_ns) {
      continue;
    }
    // A host that waits costs its GPU nothing until that has run what it was given.
    const auto next = std::ranges::upper_bound(reached, std::pair(span.from_ns, INT64_MAX));
    if (!span.on_stream && next != reached.begin()) {
      span.from_ns = std::max(span.from_ns, std::prev(next)->second);
    }
    of_step_.push_back(span);
  }
  std::ranges::sort(of_step_, {}, &Span::from_ns);
}

void RecentSteps::addStep(const StepEdge& start, const StepEdge& end) {
  const int64_t start_ns = start.device_ns.value_or(start.host_ns);
  const int64_t end_ns = std::max(end.device_ns.value_or(end.host_ns), start_ns);
  collectSpans(end);

  // For each part, the time that it or any part before it covers, and up to when.
  std::array<int64_t, kParts> covered_ns{};
  std::array<int64_t, kParts> until_ns{};
  until_ns.fill(start_ns);
  for (const Span& span : of_step_) {
    const int64_t to_ns = std::min(span.to_ns, end_ns);
    for (auto part = static_cast<size_t>(span.part); part < kParts; ++part) {
      covered_ns[part] += std::max<int64_t>(to_ns - std::max(span.from_ns, until_ns[part]), 0);
      until_ns[part] = std::max(until_ns[part], to_ns);
    }
  }
  covered_ns.back() = end_ns - start_ns;

  const std::scoped_lock lock(mutex_);
  if (steps_.size() == kMostSteps) {
    steps_.pop_front();
  }
  steps_.push_back({.number = end.number, .before = total_});
  ++total_.steps;
  int64_t before_ns = 0;
  for (size_t part = 0; part < kParts; ++part) {
    total_.parts_ns[part] += covered_ns[part] - std::exchange(before_ns, covered_ns[part]);
  }
}

StepSums RecentSteps::sumOfLast(uint64_t count) const {
  const std::scoped_lock lock(mutex_);
  const auto first = std::ranges::partition_point(
      steps_, [&](const Step& step) { return steps_.back().number - step.number >= count; });
  if (first == steps_.end()) {
    return {};
  }
  StepSums sums{.steps = total_.steps - first->before.steps};
  for (size_t part = 0; part < kParts; ++part) {
    sums.parts_ns[part] = total_.parts_ns[part] - first->before.parts_ns[part];
  }
  return sums;
}

}  // namespace commlens::record
