// What device timing relies on in torch's NCCL backends, whose headers need a CUDA toolkit.
#pragma once

#include <ATen/record_function.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <functional>
#include <memory>

#include "device/communicator.h"
#include "device/timed_op.h"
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

/// Other libraries' backends call themselves "nccl" too, as torchcomms' does. Of their Work we
/// assume only that wait() makes the caller's stream wait.
enum class WorkKind : uint8_t { kClassic, kNccl2, kForeign };
[[nodiscard]] WorkKind kindOf(const c10d::Work& work);

/// Finds ProcessGroupNCCL's own stream, which is not public, while this thread dispatches an
/// asynchronous collective: that stream is current when it ends the op's row for the profiler.
class StreamFinder {
 public:
  explicit StreamFinder(c10::Stream callers);
  StreamFinder(const StreamFinder&) = delete;
  StreamFinder& operator=(const StreamFinder&) = delete;
  ~StreamFinder();

  /// The caller's, if no other was seen.
  [[nodiscard]] static std::optional<c10::Stream> found();

 private:
  at::CallbackHandle handle_;
};

/// Has the op told when the backend's watchdog finds it finished, and its communicator of a timeout
/// in work.wait(), before the abort that follows. False if the backend has no way to tell.
bool watchResult(c10d::Work& work, const std::shared_ptr<device::TimedOp>& timed_op);

}  // namespace commlens
