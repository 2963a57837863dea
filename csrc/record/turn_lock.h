// A lock that doubles as a sequence count for readers in other processes.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>

namespace commlens::record {

/// The writer's lock. It counts entries and exits, so that another process can tell whether what
/// it copied held still. A thread spins for it before it asks the kernel to wait.
class TurnLock {
 public:
  explicit TurnLock(std::atomic<uint64_t>& turn) : turn_(turn) {}

  void lock() {
    pthread_mutex_lock(&mutex_);
    count();
    std::atomic_thread_fence(std::memory_order_release);
  }
  void unlock() {
    count();
    pthread_mutex_unlock(&mutex_);
  }

 private:
  void count() {
    turn_.store(turn_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }

  std::atomic<uint64_t>& turn_;
  pthread_mutex_t mutex_ = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
};

}  // namespace commlens::record
