// The CUDA events by which we time a job's streams, and the pool that they come from.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "device/gpu.h"

namespace commlens::device {

/// How we find the time at which a stream reaches a CUDA event.
enum class Precision : uint8_t {
  kTimed,   // the GPU notes it
  kPolled,  // our thread asks many times a millisecond
  kLoose,   // it asks once a period, which is enough to tell an op that hangs
};

/// A CUDA event that we have recorded on a stream, and when the stream reached it.
struct CudaEvent {
  EventHandle handle = nullptr;
  Stream stream = nullptr;
  Precision precision = Precision::kLoose;
  int64_t recorded_from_ns = 0;  // the host's clock just before it was put in the stream
  int64_t recorded_by_ns = 0;    // and just after

  // The rest is for the timer's thread, which fills it in once the stream has reached the event.
  std::optional<int64_t> ns;
  int64_t late_ns = 0;         // how much sooner that may have been, if it is not timed
  int64_t gpu_ns = 0;          // these two if it is
  int64_t clock_error_ns = 0;  // of `ns`

  [[nodiscard]] bool timed() const { return precision == Precision::kTimed; }
  /// `ns`, but exact in its distance from an `earlier` event if both are timed.
  [[nodiscard]] int64_t nsAfter(const CudaEvent* earlier) const;
};

using CudaEventPtr = std::shared_ptr<CudaEvent>;

/// Reuses CUDA events, since destroying one can hang behind a stuck kernel. Any thread may call it,
/// and it must outlive its events.
class CudaEventPool {
 public:
  /// Enough for a host that is 4,096 ops ahead of its GPU.
  static constexpr size_t kMaxEvents = 16'384;

  CudaEventPool(const Gpu& gpu, bool timed) : gpu_(gpu), timed_(timed) {}

  /// Null when kMaxEvents are in use.
  [[nodiscard]] CudaEventPtr recordOn(Stream stream, Precision precision);
  /// In a forked child, which may find the lock held, events are no longer taken back.
  void abandon() { abandoned_ = true; }

 private:
  CudaEventPtr take();

  const Gpu& gpu_;
  bool timed_;
  std::atomic<bool> abandoned_ = false;
  std::mutex mutex_;
  std::vector<std::unique_ptr<CudaEvent>> spare_;
  size_t made_ = 0;
};

}  // namespace commlens::device
