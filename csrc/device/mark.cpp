#include "device/mark.h"

#include "record/clock.h"

namespace commlens::device {

void ReturnMark::operator()(MarkState* mark) const {
  const std::scoped_lock lock(pool->mutex_);
  pool->spare_.emplace_back(mark);
}

Mark MarkPool::take() {
  const std::scoped_lock lock(mutex_);
  if (spare_.empty()) {
    if (made_ == kMaxMarks) {
      return nullptr;
    }
    spare_.push_back(std::make_unique<MarkState>());
    ++made_;
  }
  Mark mark(spare_.back().release(), {this});
  spare_.pop_back();
  return mark;
}

Mark MarkPool::place(Stream stream) {
  Mark mark = take();
  if (mark) {
    if (mark->event == nullptr) {
      mark->event = gpu_.createEvent(timed_);
    }
    *mark = {.event = mark->event, .stream = stream, .placed_from_ns = record::nowNs()};
    gpu_.record(mark->event, stream);
    mark->placed_by_ns = record::nowNs();
  }
  return mark;
}

}  // namespace commlens::device
