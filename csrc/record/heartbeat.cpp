#include "record/heartbeat.h"

#include <pthread.h>

#include <condition_variable>
#include <csignal>
#include <mutex>

namespace commlens::record {

Heartbeat::Heartbeat(Writer& writer)
    : thread_([&writer](const std::stop_token& stop) {
        // The job's signals are for the job's threads.
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, nullptr);
        pthread_setname_np(pthread_self(), "commlens");

        std::mutex mutex;
        std::condition_variable_any stopped;
        std::unique_lock lock(mutex);
        while (!stopped.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) {
          writer.beat();
        }
      }) {}

}  // namespace commlens::record
