// Reads a thread's CPU time and its time in the run queue.
#pragma once

#include <cstdint>
#include <optional>

namespace commlens {

/// The kernel's counts of how long a thread of this process has run, and has waited for a CPU. It
/// is safe to ask about a thread that has ended. Not thread-safe.
class ThreadTimes {
 public:
  explicit ThreadTimes(int32_t thread) : thread_(thread) {}
  ThreadTimes(const ThreadTimes&) = delete;
  ThreadTimes& operator=(const ThreadTimes&) = delete;
  ~ThreadTimes();

  /// Null if the thread has ended.
  [[nodiscard]] std::optional<int64_t> cpuNs() const;
  /// Null also where the kernel doesn't count it. A wait counts once it is over.
  [[nodiscard]] std::optional<int64_t> waitNs();

 private:
  int32_t thread_;
  int fd_ = -1;
};

}  // namespace commlens
