// The Work that a caller gets for an op on a GPU.
#pragma once

#include <atomic>

#include "hook/forwarding_work.h"
#include "hook/stream_wait.h"
#include "process/pooled.h"

namespace commlens {

/// Sees the caller wait for an op on a GPU.
class DeviceWork final : public ForwardingWork, public Pooled<DeviceWork> {
 public:
  /// With `needs_watchdog`, no CUDA event tells the op's end before it is waited for. It must be
  /// made before the timer has the op.
  DeviceWork(WorkPtr work, AwaitablePtr op, bool needs_watchdog);
  DeviceWork(const DeviceWork&) = delete;
  DeviceWork& operator=(const DeviceWork&) = delete;
  ~DeviceWork() override;

  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override;
  void blockCurrentStream() override;
  bool isCompleted() override;
  void abort() override;
  FuturePtr getFuture() override;

 private:
  template <typename Block>
  void observe(const Block& block);

  AwaitablePtr op_;
  std::atomic<bool> watches_result_;
};

}  // namespace commlens
