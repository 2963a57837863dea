#include "record/update_log.h"

#include <algorithm>
#include <span>
#include <string>
#include <utility>

#include "record/clock.h"
#include "record/packer.h"

namespace commlens::record {
namespace {

// Enough for a model's distinct shapes, in at most a few dozen cells.
constexpr size_t kMostShapes = 48;
constexpr int64_t kMostElements = int64_t{1} << 60;  // so that no sum overflows

std::string packParameters(const Parameters& parameters) {
  std::vector<Shape> distinct;
  for (const Shape shape : parameters.shapes) {
    const auto is_same = [&](Shape other) { return std::ranges::equal(shape, other); };
    if (distinct.size() < kMostShapes && std::ranges::none_of(distinct, is_same)) {
      distinct.push_back(shape);
    }
  }
  std::string out;
  {
    Packer packer(out);
    packer.array(5);
    packer.each(parameters.hooked, parameters.plain, parameters.assigned, parameters.shapes.size());
    packer.array(distinct.size());
    for (const Shape shape : distinct) {
      packer.put(shape);
    }
  }
  return out;
}

}  // namespace

void UpdateLog::beginBackward() {
  if (window_.has_step) {
    window_ = {.number = window_.number + 1, .has_step = false};
  }
  ++open_backwards_;
  pass_has_reduced_ = false;
}

void UpdateLog::endBackward() {
  open_backwards_ = std::max(open_backwards_ - 1, 0);
}

void UpdateLog::addReduction(int64_t elements) {
  // A job without an optimizer has one window for its whole run.
  int64_t& sum = open_backwards_ > 0 ? window_.in_backward : window_.outside;
  sum = std::min(sum + std::min(elements, kMostElements), kMostElements);
  passes_ += open_backwards_ > 0 && !std::exchange(pass_has_reduced_, true) ? 1 : 0;
}

UpdatesBody UpdateLog::judge(const Parameters& parameters, const Optimizer& optimizer) {
  has_reducer_ |= parameters.hooked > 0 || parameters.assigned > 0;
  Reducer reducer = window_.in_backward == 0 ? Reducer::kNothing : Reducer::kPart;
  reducer = window_.in_backward >= parameters.hooked ? Reducer::kAll : reducer;
  // What a reducer launches is for its own parameters, however often it reduces them.
  const int64_t by_hand =
      window_.outside + (has_reducer_ ? 0 : window_.in_backward) - window_.claimed;
  const int64_t needed = parameters.plain + (reducer == Reducer::kAll ? 0 : parameters.hooked);
  window_.claimed += std::min(by_hand, needed);
  const uint32_t steps_before = steps_by_hand_;
  steps_by_hand_ += needed > 0 && by_hand >= needed ? 1 : 0;
  return {.by_hand = by_hand,
          .steps = 1,
          .first_pass = passes_,
          .passes_per_step = passes_ - optimizer.passes,
          .steps_by_hand = steps_before,
          .reducer = reducer,
          .is_short = by_hand < needed};
}

void UpdateLog::addStep(const OptimizerStep& step, const std::function<uint32_t()>& use_caller) {
  // Without a backward pass, a step only makes the optimizer's state, as for a checkpoint.
  if (window_.number == 0 || open_backwards_ > 0) {
    return;
  }
  window_.has_step = true;
  Optimizer& optimizer = find(step.optimizer);
  if (optimizer.window == window_.number) {
    return;
  }
  const Parameters& parameters = step.parameters;
  const std::array elements{parameters.hooked, parameters.plain, parameters.assigned};
  UpdatesBody body = judge(parameters, optimizer);
  UpdatesBody* run = newestRun(optimizer);
  if (run != nullptr && run->steps == 1) {  // one step has no pace
    publish(run->passes_per_step, body.passes_per_step);
  }
  const bool keeps_pace = run == nullptr || run->passes_per_step == body.passes_per_step;
  if (!keeps_pace || (body.is_short && (parameters.plain > 0 || body.reducer != Reducer::kPart))) {
    publish(ring_.header().irregularities, ring_.header().irregularities + 1);
  }
  optimizer.window = window_.number;
  optimizer.passes = passes_;
  if (std::exchange(optimizer.elements, elements) == elements && run != nullptr && keeps_pace &&
      run->reducer == body.reducer && run->is_short == body.is_short) {
    publish(run->by_hand, std::max(run->by_hand, body.by_hand));
    publish(run->steps, run->steps + 1);
    return;
  }

  endRun(optimizer);
  const std::string packed = packParameters(parameters);
  optimizer.cell = ring_.claim();
  body.first_ns = nowNs();
  body.first_step = static_cast<uint32_t>(step.step);
  body.caller = use_caller();
  body.parameters =
      ring_.makeRoom(packed.size()) ? ring_.define(packed, Ring::kUsesNothing) : kNoCell;
  body.optimizer = static_cast<uint8_t>(&optimizer - optimizers_.data());
  optimizer.stamp = kFollowedBit.with(markerStamp(MarkerKind::kUpdates, runs_++), true);
  ring_[optimizer.cell].updates = body;
  publish(ring_[optimizer.cell].stamp, optimizer.stamp);
}

/// A new one takes the place of the one that has not stepped for longest.
UpdateLog::Optimizer& UpdateLog::find(uint32_t id) {
  auto* found = std::ranges::find(optimizers_, id, &Optimizer::id);
  if (found == optimizers_.end()) {
    found = std::ranges::min_element(optimizers_, {}, &Optimizer::window);
    endRun(*found);
    *found = {.id = id};
  }
  return *found;
}

UpdatesBody* UpdateLog::newestRun(const Optimizer& optimizer) {
  if (optimizer.cell == kNoCell || ring_[optimizer.cell].loadStamp() != optimizer.stamp) {
    return nullptr;
  }
  ring_.noteChange(optimizer.cell);
  return &ring_[optimizer.cell].updates;
}

void UpdateLog::endRun(const Optimizer& optimizer) {
  if (newestRun(optimizer) != nullptr) {
    publish(ring_[optimizer.cell].stamp, kFollowedBit.with(optimizer.stamp, false));
  }
}

}  // namespace commlens::record
