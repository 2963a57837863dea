#include "hook/streams.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <atomic>
#include <unordered_map>

#include "hook/timers.h"
#include "process/fork.h"

namespace commlens {
namespace {

constexpr c10::StreamId kDefaultStream = 0;
constexpr c10::StreamId kUnknownStream = -1;
/// torch's pools have 32 streams for each priority, but a job can wrap any number of its own.
constexpr size_t kMostSideStreams = 1024;

std::atomic<c10::StreamId> compute_stream = kUnknownStream;
std::atomic<c10::DeviceIndex> latest_gpu = -1;

// A loader's forked worker opens ranges too, and must leave CUDA alone.
[[maybe_unused]] const int kForgetsGpuAtFork =
    pthread_atfork(nullptr, nullptr, [] { latest_gpu = -1; });

/// Guarded by forkSafeMutex<OpsAhead>().
std::unordered_map<c10::Stream, OpsAhead>& sideStreams() {
  static auto* streams = new std::unordered_map<c10::Stream, OpsAhead>;
  return *streams;
}

void extendSideStream(c10::Stream stream, const OpsAhead& ops) {
  const std::scoped_lock lock(forkSafeMutex<OpsAhead>());
  if (sideStreams().size() >= kMostSideStreams) {
    sideStreams().clear();
  }
  auto& ahead = sideStreams()[stream].by_stream;
  std::erase_if(ahead, [](const auto& item) { return item.second.expired(); });
  for (const auto& [origin, weak] : ops.by_stream) {
    // An old event must not hide a later op of the same stream.
    const auto known = ahead[origin].lock();
    const auto timed_op = weak.lock();
    if (timed_op && (!known || known->launch_ns <= timed_op->launch_ns)) {
      ahead[origin] = weak;
    }
  }
}

}  // namespace

c10::Stream currentStream(c10::Device device) {
  const c10::Stream stream = c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
  latest_gpu.store(stream.device_index(), std::memory_order_relaxed);
  return stream;
}

device::Stream nativeHandle(c10::Stream stream) {
  return c10::impl::getDeviceGuardImpl(stream.device_type())->getStreamNativeHandle(stream);
}

std::optional<c10::Stream> streamOfLatestGpu() {
  // Asking for the current GPU could make a context.
  const c10::DeviceIndex gpu = latest_gpu;
  return gpu < 0 ? std::nullopt : std::optional(currentStream({c10::kCUDA, gpu}));
}

void declareComputing() {
  const std::optional<c10::Stream> stream = streamOfLatestGpu();
  compute_stream = stream ? stream->id() : kDefaultStream;
}

bool isComputeStream(c10::Stream stream) {
  const c10::StreamId computing = compute_stream;
  return stream.id() == kDefaultStream || stream.id() == computing || computing == kUnknownStream;
}

device::StreamRole roleOf(c10::Stream stream) {
  return isComputeStream(stream) ? device::StreamRole::kCompute : device::StreamRole::kSide;
}

device::CudaEventPtr tryRecordEvent(device::Timer& timer, c10::Stream stream,
                                    device::Precision least) {
  const device::Stream handle = nativeHandle(stream);
  return timer.canRecordOn(handle) ? timer.recordEvent(handle, roleOf(stream), least) : nullptr;
}

void putOnSideStream(c10::Stream stream, const std::shared_ptr<device::TimedOp>& timed_op) {
  extendSideStream(stream, {.by_stream = {{stream.id(), timed_op}}});
}

OpsAhead opsAheadOf(c10::Stream stream) {
  const std::scoped_lock lock(forkSafeMutex<OpsAhead>());
  const auto found = sideStreams().find(stream);
  return found != sideStreams().end() ? found->second : OpsAhead{};
}

void awaitOps(c10::Stream stream, const OpsAhead& ops) {
  if (!isComputeStream(stream)) {
    extendSideStream(stream, ops);
    return;
  }
  for (const auto& [origin, weak] : ops.by_stream) {
    const auto timed_op = weak.lock();
    if (!timed_op || timed_op->ended() || timed_op->awaited) {
      continue;
    }
    device::Timer* timer = timerFor(stream.device_index());
    if (timer == timed_op->timer) {
      timer->addJoin(timed_op, tryRecordEvent(*timer, stream));
    }
    timed_op->awaited = true;
  }
}

}  // namespace commlens
