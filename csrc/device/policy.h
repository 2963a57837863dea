// Which of our CUDA events may have timing. The GPU drains a hardware queue before it notes a time
// (pytorch/pytorch#143890), so a timed event can stall every stream that shares its queue. An event
// without timing stalls nothing.
#pragma once

#include <cstdint>

#include "device/cuda_event.h"

namespace commlens::device {

/// The values of COMMLENS_DEVICE_TIMING.
enum class Level : uint8_t {
  kOff,
  kCallers,  // events are timed on the streams on which the job calls its ops
  kGroups,   // and on a group's own stream
  kAlways,   // the same, also where hardware queues are few
};

/// What a stream is for: the job's compute, its side work, or a process group's own ops.
enum class StreamRole : uint8_t { kCompute, kSide, kGroup };

/// The sample of steps, which is the same on all ranks. The first steps give a short job its
/// verdict. After them, a few in a row of every 64 are polled, so that the latest steps give one
/// too. Those of every 2,560 that are timed would cost under 0.2% if they lost all their overlap.
constexpr Precision precisionInStep(uint64_t step) {
  constexpr uint64_t kFirstSteps = 32;
  constexpr uint64_t kStepsInARow = 5;
  if (step < kFirstSteps || step % 2560 < kStepsInARow) {
    return Precision::kTimed;
  }
  return step % 64 < kStepsInARow ? Precision::kPolled : Precision::kLoose;
}

}  // namespace commlens::device
