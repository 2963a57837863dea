#include "record/history.h"

#include <algorithm>
#include <cstdlib>
#include <ranges>
#include <span>
#include <string>
#include <utility>

#include "record/fingerprint.h"
#include "record/packer.h"

namespace commlens::record {
namespace {

// The ring's cells for each milestone and each incident, which with its cause takes up to seven.
constexpr uint64_t kCellsPerMilestone = 32;
constexpr uint64_t kCellsPerIncident = 256;
constexpr uint64_t kMostMilestones = 1024;  // about one for each pixel of a chart
constexpr uint64_t kMostIncidents = 128;
constexpr size_t kMostFileBytes = 160;
constexpr size_t kMostNameBytes = 70;
constexpr size_t kMostPlaces = 256;

constexpr uint64_t kLeastUsualSteps = 5;  // so that two steps of warm-up don't make the median
// A step is unusual beyond the largest of these: five standard deviations of normal jitter in
// median deviations, a tenth of the step, and the time that waking a thread can take.
constexpr int64_t kDeviations = 8;
constexpr int64_t kStepParts = 10;
constexpr int64_t kLeastExcessNs = 1'000'000;
constexpr uint64_t kMostGapSteps = 4;  // usual ones, within an incident
// A step that loses this many times more or less than an incident's steps do is no part of it.
constexpr int64_t kUnlike = 8;
// A shorter loss is a hiccup of the host's, and not worth a cell.
constexpr int64_t kLeastLostNs = 100'000'000;
// An incident that has lasted this long, and as long as the run before it, is the job's new pace.
constexpr uint64_t kLeastNewPaceSteps = 1024;

template <size_t kSize>
int64_t medianOf(std::array<int64_t, kSize> values, uint64_t count) {
  const std::span known = std::span(values).first(std::min<uint64_t>(count, kSize));
  const auto middle = known.begin() + (std::ssize(known) / 2);
  std::ranges::nth_element(known, middle);
  return *middle;
}

}  // namespace

void History::addStep(const StepEnd& end) {
  if (last_ && end.is_marked && !last_->is_marked) {
    clear();
  }
  if (last_ && (end.is_marked != last_->is_marked || end.step <= last_->step)) {
    return;
  }
  addMilestone(end);
  const std::optional<StepEnd> before = std::exchange(last_, end);
  if (!before || before->step + 1 != end.step) {
    settleSamples(nullptr);
    return;
  }
  const int64_t length_ns = end.end_ns - before->end_ns - (end.idle_ns - before->idle_ns);
  std::optional<int64_t> work_ns;
  if (end.blocked_ns && before->blocked_ns) {
    work_ns = std::max<int64_t>(length_ns - (*end.blocked_ns - *before->blocked_ns), 0);
  }
  judge(end.step, length_ns, work_ns);
}

/// For a job that turns out to mark its steps, which then count instead of its optimizer's.
void History::clear() {
  closeIncident();
  for (auto* cells : {&milestones_, &incidents_}) {
    for (const uint32_t index : std::exchange(*cells, {})) {
      freeCell(index);
    }
  }
  last_.reset();
  places_.clear();
  stride_ = 1;
  lengths_ = works_ = 0;
}

void History::addMilestone(const StepEnd& end) {
  const auto is_between = [&](uint32_t index) {
    return index != milestones_.front() && ring_[index].number() % stride_ != 0;
  };
  if (milestones_.size() >= std::min(ring_.header().cells / kCellsPerMilestone, kMostMilestones) &&
      !is_between(milestones_.back())) {
    stride_ *= 2;
    for (const uint32_t index : std::exchange(milestones_, {})) {
      if (!milestones_.empty() && is_between(index)) {
        freeCell(index);
      } else {
        milestones_.push_back(index);
      }
    }
  }
  if (milestones_.empty() || !is_between(milestones_.back())) {
    milestones_.push_back(ring_.claim());
  }
  Cell& cell = ring_[milestones_.back()];
  ring_.noteChange(milestones_.back());
  retract(cell, makeStamp(Kind::kClaimed, 0));
  cell.milestone = {.end_ns = end.end_ns, .idle_ns = end.idle_ns};
  publish(cell.stamp, markerStamp(MarkerKind::kMilestone, end.step));
}

void History::judge(uint64_t step, int64_t length_ns, std::optional<int64_t> work_ns) {
  const int64_t excess_ns = length_ns - usual_length_ns_;
  const int64_t mean_ns = open_ ? open_->body.lost_ns / open_->body.steps : 0;
  if (open_ && (step > open_->first_step + open_->body.span + kMostGapSteps + 1 ||
                excess_ns > kUnlike * mean_ns)) {
    closeIncident();
  }
  if (lengths_ < kLeastUsualSteps || length_ns <= limit_ns_) {
    settleSamples(&Place::usual_ns);
    addUsual(length_ns, work_ns);
    return;
  }
  if (open_ && kUnlike * excess_ns < mean_ns) {
    settleSamples(nullptr);
    return;
  }
  Incident& incident =
      open_ ? *open_ : open_.emplace(Incident{.body = {.cause = kNoCell}, .first_step = step});
  settleSamples(&Place::incident_ns);
  IncidentBody& body = incident.body;
  body.span = static_cast<uint32_t>(step - incident.first_step);
  ++body.steps;
  body.lost_ns += excess_ns;
  if (work_ns && works_ > 0) {
    ++body.timed_steps;
    body.work_ns += *work_ns - usual_work_ns_;
  }
  if (body.lost_ns >= kLeastLostNs) {
    storeIncident(incident);
  }
  if (body.steps >= std::max(kLeastNewPaceSteps, incident.first_step)) {
    closeIncident();
    places_.clear();
    lengths_ = works_ = 0;
  }
}

void History::addUsual(int64_t length_ns, std::optional<int64_t> work_ns) {
  lengths_ns_[lengths_++ % kWindow] = length_ns;
  if (work_ns) {
    works_ns_[works_++ % kWindow] = *work_ns;
  }
  // Once the window is full its median moves slowly, so most steps are spared the work.
  if (lengths_ > kWindow && lengths_ % (kWindow / 2) != 0) {
    return;
  }
  usual_length_ns_ = medianOf(lengths_ns_, lengths_);
  usual_work_ns_ = works_ > 0 ? medianOf(works_ns_, works_) : 0;
  std::array<int64_t, kWindow> deviations_ns{};
  std::ranges::transform(lengths_ns_, deviations_ns.begin(),
                         [&](int64_t each) { return std::abs(each - usual_length_ns_); });
  limit_ns_ = usual_length_ns_ + std::max({kDeviations * medianOf(deviations_ns, lengths_),
                                           usual_length_ns_ / kStepParts, kLeastExcessNs});
}

void History::addSample(int32_t thread, const Stack& stack, int64_t length_ns) {
  const std::vector<Stack::Frame>& frames = stack.frames();
  if (!last_ || last_->thread != thread || frames.empty()) {
    return;
  }
  const auto inward = std::views::reverse(frames);
  const auto users = std::ranges::find_if(
      inward, [](const Stack::Frame& each) { return !each.function->in_library; });
  const Stack::Frame& frame = users != inward.end() ? *users : frames.back();
  auto place = std::ranges::find_if(places_, [&](const Place& each) {
    return each.line == frame.line && each.function->hash == frame.function->hash;
  });
  if (place == places_.end()) {
    if (places_.size() >= kMostPlaces) {
      places_.erase(std::ranges::min_element(places_, {}, [](const Place& each) {
        return each.pending_ns + each.usual_ns + each.incident_ns;
      }));
    }
    place = places_.insert(places_.end(), {.function = frame.function, .line = frame.line});
  }
  place->pending_ns += length_ns;
  has_pending_samples_ = true;
}

/// Adds the samples of the step that has just ended to one of each place's sums, or to none.
void History::settleSamples(int64_t Place::* sum) {
  if (!std::exchange(has_pending_samples_, false)) {
    return;
  }
  for (Place& place : places_) {
    const int64_t pending_ns = std::exchange(place.pending_ns, 0);
    if (sum != nullptr) {
      place.*sum += pending_ns;
    }
  }
}

/// An incident is stored while it lasts, since the process may die in it.
void History::storeIncident(Incident& incident) {
  if (incident.cell == kNoCell) {
    if (incidents_.size() >= std::min(ring_.header().cells / kCellsPerIncident, kMostIncidents)) {
      const auto least = std::ranges::min_element(
          incidents_, {}, [&](uint32_t index) { return ring_[index].incident.lost_ns; });
      if (ring_[*least].incident.lost_ns > incident.body.lost_ns) {
        return;
      }
      freeCell(*least);
      incidents_.erase(least);
    }
    incident.cell = ring_.claim();
  }
  const uint32_t earlier_cause = incident.body.cause;
  nameCause(incident);
  Cell& cell = ring_[incident.cell];
  ring_.noteChange(incident.cell);
  // Each word makes sense by itself, so a reader can take the cell while it is being rewritten.
  cell.incident = incident.body;
  publish(cell.stamp, markerStamp(MarkerKind::kIncident, incident.first_step));
  if (incident.body.cause != earlier_cause) {
    ring_.release(earlier_cause);
  }
}

/// The cause is the place with the most time beyond what as many usual steps spend there.
void History::nameCause(Incident& incident) {
  const double share = incident.body.steps / static_cast<double>(lengths_);
  const auto excess_ns = [&](const Place& place) {
    return place.incident_ns - static_cast<int64_t>(share * static_cast<double>(place.usual_ns));
  };
  const auto most = std::ranges::max_element(places_, {}, excess_ns);
  if (most == places_.end()) {
    return;
  }
  incident.body.cause_ns = excess_ns(*most);
  const Function& function = *most->function;
  const uint64_t hash = Fingerprint::of({function.hash, static_cast<uint64_t>(most->line)});
  if (std::exchange(incident.cause, hash) != hash) {
    const std::string_view path = function.path;
    std::string payload;
    Packer(payload).tuple(path.substr(path.size() - std::min(path.size(), kMostFileBytes)),
                          std::max(most->line, 0),
                          std::string_view(function.qualified_name).substr(0, kMostNameBytes));
    incident.body.cause = ring_.define(payload, Ring::kUsesNothing);
  }
}

void History::closeIncident() {
  if (const std::optional<Incident> over = std::exchange(open_, std::nullopt)) {
    if (over->cell != kNoCell) {
      incidents_.push_back(over->cell);
    }
    for (Place& place : places_) {
      place.incident_ns = 0;
    }
  }
}

void History::freeCell(uint32_t index) {
  Cell& cell = ring_[index];
  const uint32_t cause = cell.holds(MarkerKind::kIncident) ? cell.incident.cause : kNoCell;
  retract(cell, 0);
  ring_.noteChange(index);
  ring_.release(cause);
}

}  // namespace commlens::record
