// The few functions of libcuda that we call, under their names in its binary interface.
#pragma once

#include <dlfcn.h>

#include <array>

namespace commlens::device {

/// Pointers into the libcuda that torch has loaded. Unless it is `complete`, none may be called.
struct Driver {
  static constexpr int kNotReady = 600;
  /// What every call returns once a kernel or the hardware has failed: an uncorrectable ECC or
  /// NVLink error, a contained error, an illegal address, a launch timeout, an assertion, and the
  /// other exceptions on the device.
  static constexpr auto kFaults =
      std::to_array({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721});
  static constexpr int kCaptureModeRelaxed = 2;
  static constexpr unsigned kEventWithoutTiming = 2;

  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  bool complete = library != nullptr;

  /// Each returns a CUresult: 0, or an error.
  template <typename... Arguments>
  using Function = int (*)(Arguments...);

  Function<int, const char**> get_error_name = find("cuGetErrorName");
  Function<int*, int> get_device = find("cuDeviceGet");
  Function<int, unsigned*, int*> get_context_state = find("cuDevicePrimaryCtxGetState");
  Function<void**, int> retain_context = find("cuDevicePrimaryCtxRetain");
  Function<void**> get_context = find("cuCtxGetCurrent");
  Function<void*> push_context = find("cuCtxPushCurrent_v2");
  Function<void**> pop_context = find("cuCtxPopCurrent_v2");
  Function<int*> exchange_capture_mode = find("cuThreadExchangeStreamCaptureMode");
  Function<void*, int*> is_capturing = find("cuStreamIsCapturing");
  Function<void**, unsigned> create_event = find("cuEventCreate");
  Function<void*, void*> record_event = find("cuEventRecord");
  Function<void*> query_event = find("cuEventQuery");
  Function<float*, void*, void*> elapsed_ms = find("cuEventElapsedTime");

 private:
  struct Symbol {
    void* address;

    template <typename... Arguments>
    operator Function<Arguments...>() const {  // NOLINT(*-explicit-*)
      return reinterpret_cast<Function<Arguments...>>(address);
    }
  };

  Symbol find(const char* name) {
    void* address = complete ? dlsym(library, name) : nullptr;
    complete = address != nullptr;
    return {address};
  }
};

}  // namespace commlens::device
