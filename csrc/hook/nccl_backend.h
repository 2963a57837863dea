// What device timing relies on in torch's NCCL backends, whose headers need a CUDA toolkit.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <functional>
#include <memory>

#include "device/communicator.h"
#include "device/gpu.h"
#include "hook/hook.h"

namespace commlens {

/// Finds out from the group's CUDA backend when it fails, without keeping the group alive.
[[nodiscard]] std::shared_ptr<device::Communicator> communicatorOf(
    const c10::intrusive_ptr<c10d::ProcessGroup>& process_group);

/// Has `communicator` fail when the backend aborts itself. Only nccl2 says so, from torch 2.14.
template <typename Backend>
void listenForAborts(Backend& backend, const std::shared_ptr<device::Communicator>& communicator) {
  constexpr int64_t kHookId = 0x636f6d6d6c656e73;  // "commlens"
  if constexpr (requires { backend.registerAbortHook(kHookId, std::function<void()>()); }) {
    try {
      backend.registerAbortHook(kHookId, [communicator] {
        settleDevices();
        communicator->fail(device::Communicator::kAborted);
        settleDevices();  // the process may end next
      });
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a backend without the hooks
    }
  }
}

/// How many ncclGroupStart() calls ProcessGroupNCCL has open on this thread. Until the last is
/// closed, nothing that it is given reaches a stream.
[[nodiscard]] uint64_t openNcclGroups();

/// Whether getFuture() changes nothing. nccl2's makes the future on demand, and in its first
/// release also makes the caller's stream wait, so there we leave the call to the job.
[[nodiscard]] bool futureIsFree(const c10d::Work& work);

/// The event that the backend recorded behind an op, which lasts as long as the op's future does.
/// Null where there is none.
[[nodiscard]] device::Event eventBehind(c10::ivalue::Future& future, c10::Device device);

/// Sees to it that `communicator` hears of a timeout in work.wait(), before the abort that follows.
void watchForTimeout(c10d::Work& work, const std::shared_ptr<device::Communicator>& communicator);

}  // namespace commlens
