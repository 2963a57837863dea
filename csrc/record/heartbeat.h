// Lets readers tell a stuck process from a suspended or a dead one.
#pragma once

#include <functional>
#include <thread>

#include "record/writer.h"

namespace commlens::record {

/// A thread that shows readers that the process is alive, whatever the job's threads are doing, and
/// notes when it has been suspended. It also takes the page faults of a growing record, and then
/// calls `also`.
class Heartbeat {
 public:
  /// Returns once the thread holds `Handover::alive`. Throws std::system_error.
  explicit Heartbeat(Writer& writer, std::function<void()> also = [] {});

 private:
  std::jthread thread_;
};

}  // namespace commlens::record
