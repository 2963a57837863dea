// Mutexes that are safe in a process that forks, as data loaders do.
#pragma once

#include <pthread.h>

#include <mutex>

namespace commlens {

/// Holds the mutex that forkSafeMutex() returns, and registers it with fork().
template <typename Owner>
struct ForkSafeMutex {
  static inline std::mutex mutex;
  // Registered as the library loads. Later the caller might hold another of these mutexes, and
  // registering waits for a fork that is under way, which in turn waits for that mutex.
  static inline const int kRegistered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
};

/// The one mutex of `Owner`. A fork waits for it, so that the child never finds it held by a
/// thread that isn't there. No two of these may be held at once.
template <typename Owner>
std::mutex& forkSafeMutex() {
  static_cast<void>(&ForkSafeMutex<Owner>::kRegistered);  // only what is used gets instantiated
  return ForkSafeMutex<Owner>::mutex;
}

}  // namespace commlens
