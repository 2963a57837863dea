// The steps that each of our dispatcher kernels takes before and after it calls the backend.
#pragma once

#include <optional>

#include "hook/arguments.h"
#include "hook/device_completion.h"
#include "hook/operation.h"
#include "process/dispatch.h"

namespace commlens {

/// What the hook does around one op's dispatch. For the op's own thread, which must keep the
/// process group alive meanwhile.
class Interception {
 public:
  // NOLINTNEXTLINE(modernize-use-equals-default): which would have all of it zeroed for each op.
  Interception() {}

  /// Numbers the op and, unless recording is disabled, writes its event.
  void launch(const Arguments& arguments);

  /// Returns or throws what the backend does. A monitored barrier runs inside the dispatch.
  template <typename Redispatch>
  decltype(auto) dispatch(bool runs_in_dispatch, const Redispatch& redispatch) {
    try {
      const DispatchScope scope(dispatch_ ? &*dispatch_ : nullptr);
      return redispatch();
    } catch (const std::exception&) {
      refuse(/*started=*/runs_in_dispatch);
      throw;
    }
  }

  [[nodiscard]] bool needsFollowing() const { return operation_ && operation_->needsFollowing(); }
  /// Sees to it that the op ends. `work` is replaced where the caller's waiting must be seen.
  void follow(WorkPtr& work) noexcept;

 private:
  void launchOnGpu(const Arguments& arguments);
  void refuse(bool started) noexcept;

  size_t op_index_ = 0;
  Route* route_ = nullptr;
  SequenceKey sequence_key_;
  std::optional<uint64_t> seq_;
  OperationPtr operation_;
  std::optional<Dispatch> dispatch_;  // these two for ops on a GPU alone
  std::optional<DeviceLaunch> on_device_;
};

}  // namespace commlens
