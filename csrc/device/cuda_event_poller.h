// The part of the timer that asks the driver which CUDA events have been reached.
#pragma once

#include <cstdint>
#include <deque>
#include <map>

#include "device/cuda_event.h"
#include "device/gpu.h"
#include "device/gpu_clock.h"

namespace commlens::device {

/// Polls CUDA events, to find out when their streams reach them. For one attached thread.
class CudaEventPoller {
 public:
  /// A stream's events must come in the order in which they were recorded.
  void add(CudaEventPtr event);
  /// Gives their times to the events that have been reached. It asks about none that is behind an
  /// unreached one, since the job's threads need the driver too.
  void poll();
  /// How long the next poll can wait, but no longer than `most_ns`.
  [[nodiscard]] int64_t pollIntervalNs(int64_t most_ns);
  [[nodiscard]] bool wantsTimedEventsSoon(int64_t now_ns) const;
  /// Stops asking about the events that nobody else holds.
  void forgetUnused();

 private:
  struct Queue {
    std::deque<CudaEventPtr> events;
    size_t polled = 0;
    size_t timed = 0;
    int64_t unreached_ns = 0;  // when the first was last found so
  };

  void poll(Queue& queue);

  GpuClock clock_;
  std::map<Stream, Queue> streams_;
  int64_t changed_ns_ = 0;        // when an event last came or was reached
  int64_t syncing_until_ns_ = 0;  // when the polls that synced the clock are paid off
};

}  // namespace commlens::device
