// Finds the event that a call to NCCL belongs to, or makes one.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "nccl/comm.h"
#include "nccl/run.h"
#include "nccl/task.h"
#include "record/kept_call.h"

namespace commlens::nccl {

/// What somebody asked of NCCL: a c10d op, with all the calls that it makes, or one direct call. It
/// runs once, or at every replay of the graph that captured it. Not thread-safe.
class Request {
 public:
  /// Starts watching the dispatcher.
  static void watch();

  /// The request that the calling thread is making.
  static std::shared_ptr<Request> current(const std::shared_ptr<Comm>& comm, std::string_view op,
                                          int64_t bytes, bool captured);

  /// The run that `task` is part of, when its call runs for the `nth` time. Null if unrecorded.
  std::shared_ptr<Run> runFor(const Task& task, uint64_t nth);

  [[nodiscard]] Comm& comm() const { return *comm_; }

 private:
  void keepContext(const record::Launch& launch);
  std::shared_ptr<Run> beginEvent(const Task& task);

  std::shared_ptr<Comm> comm_;
  bool captured_ = false;
  bool from_c10d_ = false;
  std::optional<record::Ticket> event_;
  std::unique_ptr<record::KeptCall> call_;  // of a captured c10d op
  std::optional<record::Shared> site_;
  std::optional<record::Stack> stack_;
  std::optional<record::Shared> thread_;
  std::optional<record::Shared> module_;
  std::optional<record::Shared> region_;
  uint64_t runs_ = 0;
  std::shared_ptr<Run> run_;
};

}  // namespace commlens::nccl
