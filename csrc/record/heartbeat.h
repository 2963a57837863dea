#pragma once

#include <chrono>
#include <thread>

#include "record/writer.h"

namespace commlens::record {

/// A thread that shows readers that the process is alive, whatever the job's threads are doing.
/// It also does the waiting for the file system.
class Heartbeat {
 public:
  /// The last beats must show which rank died first, and a launcher ends the rest within 0.1 s.
  static constexpr std::chrono::milliseconds kPeriod{10};

  explicit Heartbeat(Writer& writer);

 private:
  std::jthread thread_;
};

}  // namespace commlens::record
