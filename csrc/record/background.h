// The set-up that each of our own threads needs.
#pragma once

#include <pthread.h>

#include <csignal>

namespace commlens::record {

/// Names the calling thread, one of our own, and leaves the job's signals to the job's threads.
inline void becomeBackgroundThread(const char* name) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), name);
}

}  // namespace commlens::record
