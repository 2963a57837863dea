// The part of libcuda's interface that commlens and torch use. torch makes its events and streams
// through the runtime, so the events, streams, waits and queries that are counted here are
// commlens's.
#include <unistd.h>

#include <utility>
#include <vector>

#include "device.h"

namespace emulator {
namespace {

constexpr unsigned kWithoutTiming = 2;
constexpr int kIllegalAddress = 700;

thread_local std::vector<void*> contexts_below;  // the current one

template <typename Call>
int inContext(const Call& call) {
  ++controls().driver_calls;
  return currentContext() != nullptr ? call() : kInvalidContext;
}

int driverQuery(void* event) {
  controls().driver_queries_by_main_thread += static_cast<int>(gettid() == getpid());
  const int error = controls().driver_error;
  return error != 0 ? error : queryEvent(event);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int cuGetErrorName(int error, const char** name) {
  *name = error == kIllegalAddress ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_UNKNOWN";
  return 0;
}

int cuGetErrorString(int error, const char** text) {
  return cuGetErrorName(error, text);
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuDeviceGetAttribute(int* value, int /*attribute*/, int /*device*/) {
  *value = 0;  // it has none of the optional features
  return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* /*flags*/, int* active) {
  *active = static_cast<int>((controls().contexts >> device) & 1U);
  return 0;
}

int cuCtxGetCurrent(void** context) {
  ++controls().driver_calls;
  *context = currentContext();
  return 0;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  controls().contexts |= 1U << device;
  *context = primaryContext(device);
  return 0;
}

int cuCtxSetCurrent(void* context) {
  ++controls().driver_calls;
  currentContext() = context;
  return 0;
}

int cuCtxPushCurrent_v2(void* context) {
  ++controls().driver_calls;
  contexts_below.push_back(std::exchange(currentContext(), context));
  return 0;
}

int cuCtxPopCurrent_v2(void** context) {
  ++controls().driver_calls;
  *context = std::exchange(currentContext(), contexts_below.back());
  contexts_below.pop_back();
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  ++controls().driver_calls;
  return exchangeCaptureMode(mode);
}

int cuStreamCreate(void** stream, unsigned /*flags*/) {
  return inContext([&] {
    ++controls().driver_streams;
    *stream = newStream();
    return 0;
  });
}

int cuStreamIsCapturing(void* stream, int* status) {
  return inContext([&] {
    *status = captureStatus(stream);
    return 0;
  });
}

int cuStreamWaitEvent(void* stream, void* event, unsigned /*flags*/) {
  ++controls().driver_waits;
  return inContext([&] { return hold(stream, event); });
}

int cuEventCreate(void** event, unsigned flags) {
  return inContext([&] {
    ++controls().driver_events;
    *event = newEvent((flags & kWithoutTiming) == 0);
    return 0;
  });
}

int cuEventRecord(void* event, void* stream) {
  return inContext([&] { return record(event, stream); });
}

int cuEventQuery(void* event) {
  return inContext([&] { return driverQuery(event); });
}

int cuEventElapsedTime(float* ms, void* from, void* to) {
  return inContext([&] {
    const int error = driverQuery(to);
    return error != 0 ? error : elapsedMs(ms, from, to);
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace emulator
