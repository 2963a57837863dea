#pragma once

#include <chrono>
#include <functional>
#include <thread>

#include "record/writer.h"

namespace commlens::record {

/// A thread that shows readers that the process is alive, whatever the job's threads are doing.
/// It also takes the page faults of a growing record, and then calls `also`.
class Heartbeat {
 public:
  /// The last beats must show which rank died first, and a launcher ends the rest within 0.1 s.
  static constexpr std::chrono::milliseconds kPeriod{10};

  explicit Heartbeat(Writer& writer, std::function<void()> also = [] {});

 private:
  std::jthread thread_;
};

}  // namespace commlens::record
