// The Work that a caller gets for an op that the host runs, as under Gloo and MPI.
#pragma once

#include "hook/forwarding_work.h"
#include "hook/operation.h"
#include "process/pooled.h"

namespace commlens {

/// Sees the caller wait for an op that the host runs. It makes no call on the backend's Work that
/// the caller didn't, except to ask how a finished op ended.
class HostWork final : public ForwardingWork, public Pooled<HostWork> {
 public:
  HostWork(WorkPtr work, OperationPtr operation);
  HostWork(const HostWork&) = delete;
  HostWork& operator=(const HostWork&) = delete;
  ~HostWork() override;

  bool wait(std::chrono::milliseconds timeout) override;
  bool isCompleted() override;
  FuturePtr getFuture() override;

 private:
  void succeed(const record::Update& update);

  OperationPtr operation_;
};

/// Ends an op as its completed future says.
void endFromFuture(Operation& operation, const c10::ivalue::Future& future);

}  // namespace commlens
