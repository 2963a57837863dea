// The profiler plugin's state, which all of NCCL's callbacks go through.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>

#include "nccl/abi.h"
#include "nccl/comm.h"
#include "nccl/handles.h"
#include "nccl/links.h"
#include "nccl/request.h"

namespace commlens::nccl {

/// Follows NCCL's events from parent to child. Not thread-safe.
///
/// A call comes on the caller's thread. Its task comes when NCCL queues the kernel: there, on a
/// thread of CUDA's, or again at each replay of a graph. The task's channels and links come later
/// still, on the proxy thread.
class Tracker {
 public:
  Tracker();

  Handle open(uint64_t id, const char* name, int size, int rank);
  void close(Handle comm);

  Handle start(Handle comm, const abi::Descriptor& descriptor);
  void enterState(Handle handle, int state, const abi::StateArguments& arguments);
  void stop(Handle handle);

 private:
  struct Call {
    std::shared_ptr<Request> request;
    bool captured = false;
    uint64_t runs = 0;
  };
  struct Queued {
    std::shared_ptr<Run> run;
    int unstarted = 0;
    int unstopped = 0;
  };

  template <typename Api>
  Handle startCall(Handle comm, Handle group, const Api& api);
  template <typename Fields>
  Handle startTask(Handle parent, const Fields& fields);
  Handle startChannel(Handle parent, const abi::KernelChannel& channel);
  Handle startLink(Handle parent, const abi::ProxyOp& op);
  void finishTask(uint64_t id, const Comm& comm);

  uint64_t last_id_;
  std::map<uint64_t, std::shared_ptr<Comm>> comms_;
  HandleTable<Call, 65'536> calls_;  // some never become a task: copies, and symmetric kernels
  HandleTable<Call, 262'144> captured_calls_;
  static constexpr size_t kMostTasks = 262'144;
  HandleTable<Queued, kMostTasks> tasks_;
  std::map<const Comm*, std::deque<uint64_t>> task_order_;
  Links links_;
};

}  // namespace commlens::nccl
