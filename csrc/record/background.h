#pragma once

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>

namespace commlens::record {

/// Names the calling thread, one of our own, and leaves the job's signals to the job's threads.
inline void becomeBackgroundThread(const char* name) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), name);
}

/// A background thread that calls `action` at once, and then after each `period`.
template <typename Action>
std::jthread repeatInBackground(const char* name, std::chrono::milliseconds period,
                                const Action& action) {
  return std::jthread([name, period, action](const std::stop_token& stop) {
    becomeBackgroundThread(name);
    std::mutex mutex;
    std::condition_variable_any stopped;
    std::unique_lock lock(mutex);
    action();
    while (!stopped.wait_for(lock, stop, period, [&] { return stop.stop_requested(); })) {
      action();
    }
  });
}

}  // namespace commlens::record
