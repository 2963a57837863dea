#pragma once

#include <pthread.h>

#include <mutex>

namespace commlens {

/// The one mutex of `Owner`. A fork waits for it, so that the child never finds it held by a
/// thread that isn't there. No two of these may be held at once.
template <typename Owner>
std::mutex& forkSafeMutex() {
  static std::mutex mutex;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

}  // namespace commlens
