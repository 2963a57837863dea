#include "device/mark.h"

#include <cstdlib>

#include "record/clock.h"

namespace commlens::device {

int64_t MarkState::nsAfter(const MarkState* earlier) const {
  // Over a longer time the GPU's clock drifts by more than the anchor is off.
  const bool nearby = earlier != nullptr && earlier->ns && earlier->timed() && timed() &&
                      std::abs(gpu_ns - earlier->gpu_ns) < record::kNsPerSecond;
  return nearby ? earlier->ns.value_or(0) + gpu_ns - earlier->gpu_ns : ns.value_or(0);
}

Mark MarkPool::take() {
  std::unique_lock lock(mutex_);
  if (spare_.empty()) {
    if (made_ == kMaxMarks) {
      return nullptr;
    }
    spare_.push_back(std::make_unique<MarkState>());
    ++made_;
  }
  MarkState* taken = spare_.back().release();
  spare_.pop_back();
  lock.unlock();
  return {taken, [this](MarkState* returned) {
            std::unique_ptr<MarkState> owned(returned);
            if (!abandoned_) {
              const std::scoped_lock returning(mutex_);
              spare_.push_back(std::move(owned));
            }
          }};
}

Mark MarkPool::place(Stream stream, Precision precision) {
  Mark mark = take();
  if (mark) {
    *mark = {.event = mark->event != nullptr ? mark->event : gpu_.createEvent(timed_),
             .stream = stream,
             .precision = precision,
             .placed_from_ns = record::nowNs()};
    gpu_.record(mark->event, stream);
    mark->placed_by_ns = record::nowNs();
  }
  return mark;
}

}  // namespace commlens::device
