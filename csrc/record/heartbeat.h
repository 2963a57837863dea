#pragma once

#include <chrono>
#include <thread>

#include "record/writer.h"

namespace commlens::record {

/// A thread that shows readers that the process is alive, whatever the job's threads are doing.
class Heartbeat {
 public:
  static constexpr std::chrono::milliseconds kPeriod{500};

  explicit Heartbeat(Writer& writer);

 private:
  std::jthread thread_;
};

}  // namespace commlens::record
