// Times a stream's wait for ops on a GPU, which is their exposed communication.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <memory>
#include <span>

#include "device/timed_op.h"
#include "device/timer.h"

namespace commlens {

/// An op on a GPU, for as long as anybody can wait for it. It must be made before the timer has
/// the op.
struct Awaitable {
  Awaitable(device::Timer& timer, c10::Device device, std::shared_ptr<device::TimedOp> timed_op);
  Awaitable(const Awaitable&) = delete;
  Awaitable& operator=(const Awaitable&) = delete;
  ~Awaitable();

  device::Timer& timer;
  c10::Device device;
  std::shared_ptr<device::TimedOp> timed_op;
  bool end_is_timed;
  std::atomic_flag waited;
};
using AwaitablePtr = std::shared_ptr<Awaitable>;

/// Records a CUDA event on either side of the current stream's first wait for some ops.
class StreamWait {
 public:
  /// Just before the stream is made to wait. The ops are in the order of their launch.
  explicit StreamWait(std::span<const AwaitablePtr> ops);
  /// Just after, unless the wait threw.
  void end();

 private:
  void post();

  c10::SmallVector<AwaitablePtr, 1> ops_;
  device::Wait wait_;
};

}  // namespace commlens
