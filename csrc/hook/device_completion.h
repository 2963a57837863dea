// How an event on a GPU ends. NCCL's future completes when the op is queued, and a synchronous op
// has no Work at all, so the times come from CUDA events on streams.
#pragma once

#include <c10/util/SmallVector.h>

#include <memory>
#include <optional>

#include "device/timer.h"
#include "hook/forwarding_work.h"
#include "hook/group_registry.h"
#include "hook/nccl_backend.h"
#include "hook/operation.h"

namespace commlens {

/// A lone op, or those of a batch.
using Operations = c10::SmallVector<OperationPtr, 1>;

/// An op that can be timed, from just before its dispatch. For the op's own thread.
class DeviceLaunch {
 public:
  /// Null if the op can't be timed.
  static std::optional<DeviceLaunch> prepare(const Route& route, const Arguments& arguments,
                                             c10::Stream stream);

  /// To be called last thing before the dispatch.
  void recordReady();

  /// Sees to it that the op ends, as followOnHost() does.
  void follow(const OperationPtr& operation, WorkPtr& work) &&;

 private:
  friend WorkPtr endBatch(WorkPtr work, const std::optional<std::string>& error);

  DeviceLaunch(const Route& route, const Arguments& arguments, device::Timer& timer,
               c10::Stream stream);
  void absorb(DeviceLaunch earlier);
  WorkPtr submit(WorkPtr work);
  device::CudaEventPtr recordEnd(const WorkPtr& work);

  device::Timer* timer_;
  c10::Stream stream_;
  std::shared_ptr<device::Communicator> communicator_;
  int64_t sequence_key_;
  bool has_messages_;  // sends or recvs
  bool synchronous_ = false;
  bool seeks_stream_;
  device::CudaEventPtr ready_;
  std::unique_ptr<StreamFinder> finder_;
  Operations operations_;
};

/// Must enclose startCoalescing() and endCoalescing(), which the dispatcher doesn't see, for the
/// ops in between to be timed. The second takes what endCoalescing() returned or threw, and
/// returns the Work to use instead.
void beginBatch(const c10d::ProcessGroup& process_group);
[[nodiscard]] WorkPtr endBatch(WorkPtr work, const std::optional<std::string>& error = {});

}  // namespace commlens
