#pragma once

#include <memory>

#include "device/timed_op.h"
#include "device/timer.h"
#include "hook/forwarding_work.h"

namespace commlens {

/// Marks the caller's stream on either side of its first wait for an op on a GPU.
class DeviceWork final : public ForwardingWork {
 public:
  /// With `ends_with_future`, the op gets its end mark when the caller takes its future.
  DeviceWork(WorkPtr work, device::Timer& timer, c10::Device device,
             std::shared_ptr<device::TimedOp> timed_op, bool ends_with_future);
  DeviceWork(const DeviceWork&) = delete;
  DeviceWork& operator=(const DeviceWork&) = delete;
  ~DeviceWork() override;

  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override;
  void blockCurrentStream() override;
  void abort() override;
  FuturePtr getFuture() override;

 private:
  template <typename Block>
  void observe(const Block& block);
  device::Wait beginWait();

  device::Timer& timer_;
  c10::Device device_;
  std::shared_ptr<device::TimedOp> timed_op_;
  std::atomic_flag waited_;
  std::atomic<bool> ends_with_future_;
};

}  // namespace commlens
