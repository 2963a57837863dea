// Our only way to a GPU: a thin wrapper of the CUDA driver.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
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

  /// Gives a thread of our own to this GPU for good. Only such a thread may make the next two
  /// calls.
  void attachThisThread() const;
  [[nodiscard]] static bool reached(EventHandle event);
  /// Null until both have been reached, and negative if `to` was first. Good to 7 digits.
  [[nodiscard]] static std::optional<int64_t> elapsedNs(EventHandle from, EventHandle to);

 private:
  explicit Gpu(void* context) : context_(context) {}

  void* context_;
};

}  // namespace commlens::device
