#include "device/cuda_event.h"

#include <cstdlib>

#include "process/pooled.h"
#include "record/clock.h"

namespace commlens::device {

int64_t CudaEvent::nsAfter(const CudaEvent* earlier) const {
  // Over a longer time the GPU's clock drifts by more than the error of GpuClock's offset.
  const bool nearby = earlier != nullptr && earlier->ns && earlier->timed() && timed() &&
                      std::abs(gpu_ns - earlier->gpu_ns) < record::kNsPerSecond;
  return nearby ? earlier->ns.value_or(0) + gpu_ns - earlier->gpu_ns : ns.value_or(0);
}

CudaEventPtr CudaEventPool::take() {
  std::unique_lock lock(mutex_);
  if (spare_.empty()) {
    if (made_ == kMaxEvents) {
      return nullptr;
    }
    spare_.push_back(std::make_unique<CudaEvent>());
    ++made_;
  }
  CudaEvent* taken = spare_.back().release();
  spare_.pop_back();
  lock.unlock();
  return {taken,
          [this](CudaEvent* returned) {
            std::unique_ptr<CudaEvent> owned(returned);
            if (!abandoned_) {
              const std::scoped_lock returning(mutex_);
              spare_.push_back(std::move(owned));
            }
          },
          PoolAllocator<CudaEvent>()};
}

CudaEventPtr CudaEventPool::recordOn(Stream stream, Precision precision) {
  CudaEventPtr event = take();
  if (event) {
    *event = {.handle = event->handle != nullptr ? event->handle : gpu_.createEvent(timed_),
              .stream = stream,
              .precision = precision,
              .recorded_from_ns = record::nowNs()};
    gpu_.record(event->handle, stream);
    event->recorded_by_ns = record::nowNs();
  }
  return event;
}

}  // namespace commlens::device
