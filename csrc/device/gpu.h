// Our only way to a GPU: a thin wrapper of the CUDA driver.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>

namespace commlens::device {

using Stream = void*;       // a CUstream, which is also a cudaStream_t
using EventHandle = void*;  // a CUevent

/// The GPU's context is broken for good, and none of the job's kernels will end.
class GpuFault : public std::runtime_error {
  using runtime_error::runtime_error;
};

/// Everything that we ask of a GPU. None of it makes the host or a stream wait. Any thread may call
/// it, and it throws GpuFault, or std::runtime_error when the driver only refuses that call.
///
/// It speaks to the driver that torch has loaded, so building needs no CUDA toolkit. Unlike the
/// runtime, the driver makes no context by itself, and leaves no error behind for torch to find.
class Gpu {
 public:
  /// Null unless the process already has a context on this GPU.
  static std::unique_ptr<Gpu> open(int ordinal);

  [[nodiscard]] EventHandle createEvent(bool timed) const;
  [[nodiscard]] bool capturing(Stream stream) const;
  void record(EventHandle event, Stream stream) const;
  [[nodiscard]] bool reached(EventHandle event) const;
  /// Negative if `to` was reached first. Good to 7 digits.
  [[nodiscard]] int64_t elapsedNs(EventHandle from, EventHandle to) const;

 private:
  explicit Gpu(void* context) : context_(context) {}

  void* context_;
};

}  // namespace commlens::device
