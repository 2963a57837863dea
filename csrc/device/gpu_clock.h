// Keeps the GPU's clock in sync with the host's, from the job's own CUDA events.
#pragma once

#include <cstdint>

#include "device/cuda_event.h"
#include "device/gpu.h"

namespace commlens::device {

/// Converts the times of CUDA events from the GPU's clock to the host's. For one attached thread.
///
/// Each event was reached after it was recorded or last found unreached, and before it was found
/// reached, and all those bounds hold for one offset between the clocks. So it needs no stream of
/// its own, which could share a hardware queue with the job's.
class GpuClock {
 public:
  /// Whether a timed event has been reached. If so, the same call to the driver gives its `gpu_ns`.
  [[nodiscard]] bool read(CudaEvent& event) const;
  /// Takes an event that has been read, and was reached between these two times.
  void observe(const CudaEventPtr& event, int64_t from_ns, int64_t by_ns);
  /// Fills in the rest, for an event that it has observed.
  void convert(CudaEvent& event) const;
  /// Whether it is worth asking about events more often, to narrow the bounds.
  [[nodiscard]] bool needsSync(int64_t now_ns) const;

 private:
  CudaEventPtr reference_;  // from which the driver measures the others
  int64_t observed_ns_ = 0;
  int64_t least_ns_ = 0;  // these three are offsets from `gpu_ns` to the host's clock
  int64_t most_ns_ = 0;
  int64_t offset_ns_ = 0;
};

}  // namespace commlens::device
