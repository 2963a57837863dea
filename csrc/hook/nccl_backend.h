// What device timing relies on in torch's NCCL backends, whose headers need a CUDA toolkit.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <memory>

#include "device/communicator.h"
#include "device/gpu.h"

namespace commlens {

/// Finds out from the group's CUDA backend when it fails, without keeping the group alive.
[[nodiscard]] std::shared_ptr<device::Communicator> communicatorOf(
    const c10::intrusive_ptr<c10d::ProcessGroup>& process_group);

[[nodiscard]] device::Stream currentStream(c10::Device device);

/// How many ncclGroupStart() calls ProcessGroupNCCL has open on this thread. Until the last is
/// closed, nothing that it is given reaches a stream.
[[nodiscard]] uint64_t openNcclGroups();

/// The event that ProcessGroupNCCL recorded behind the op, on its own stream. It lasts as long as
/// `work` does. Null where there is none to be had without changing the job.
[[nodiscard]] device::Event eventBehind(c10d::Work& work, c10::Device device);

/// Sees to it that `communicator` hears of a timeout in work.wait(), before the abort that follows.
void watchForTimeout(c10d::Work& work, const std::shared_ptr<device::Communicator>& communicator);

}  // namespace commlens
