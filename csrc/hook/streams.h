// Which of a GPU's streams do the job's computing, and when they wait for the others.
//
// FSDP, DeepSpeed and Megatron call ops on side streams, where even a synchronous op holds up no
// kernel. It does so only from when a compute stream waits for an event behind it.
#pragma once

#include <c10/core/Stream.h>

#include <map>
#include <memory>
#include <optional>

#include "device/timer.h"

namespace commlens {

/// What an event or a stream is behind: the last op of each side stream that it follows.
struct OpsAhead {
  std::map<c10::StreamId, std::weak_ptr<device::TimedOp>> by_stream;
};

[[nodiscard]] c10::Stream currentStream(c10::Device device);
[[nodiscard]] device::Stream nativeHandle(c10::Stream stream);

/// A forward pass or an optimizer's step begins on this thread, so its stream computes.
void declareComputing();
/// The default stream always is one. Until a pass or a step has been seen, so is every other.
[[nodiscard]] bool isComputeStream(c10::Stream stream);
[[nodiscard]] device::StreamRole roleOf(c10::Stream stream);
/// Has `timer` record a CUDA event on the stream. Null while the stream is being captured, and
/// where Timer::recordEvent() gives none.
[[nodiscard]] device::CudaEventPtr tryRecordEvent(
    device::Timer& timer, c10::Stream stream, device::Precision least = device::Precision::kLoose);
/// The current stream of the GPU that an op last ran on. Null before any has.
[[nodiscard]] std::optional<c10::Stream> streamOfLatestGpu();

/// A side stream goes no further until the op has ended.
void putOnSideStream(c10::Stream stream, const std::shared_ptr<device::TimedOp>& timed_op);
/// For an event that is being recorded on `stream`.
[[nodiscard]] OpsAhead opsAheadOf(c10::Stream stream);
/// To be called just before `stream` is made to wait for these.
void awaitOps(c10::Stream stream, const OpsAhead& ops);

}  // namespace commlens
