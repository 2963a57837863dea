#include "record/heartbeat.h"

#include <condition_variable>
#include <mutex>

#include "record/background.h"

namespace commlens::record {

Heartbeat::Heartbeat(Writer& writer)
    : thread_([&writer](const std::stop_token& stop) {
        becomeBackgroundThread("commlens");
        std::mutex mutex;
        std::condition_variable_any stopped;
        std::unique_lock lock(mutex);
        while (!stopped.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) {
          writer.beat();
        }
      }) {}

}  // namespace commlens::record
