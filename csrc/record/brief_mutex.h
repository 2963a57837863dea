#pragma once

#include <pthread.h>

namespace commlens::record {

/// For a lock that is held for a moment: a thread spins for it before it asks the kernel to wait.
class BriefMutex {
 public:
  void lock() { pthread_mutex_lock(&mutex_); }
  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t mutex_ = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
};

}  // namespace commlens::record
