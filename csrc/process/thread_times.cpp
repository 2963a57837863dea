#include "process/thread_times.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <string>
#include <string_view>
#include <utility>

#include "record/clock.h"

namespace commlens {

ThreadTimes::~ThreadTimes() {
  if (fd_ >= 0) {
    close(fd_);
  }
}

std::optional<int64_t> ThreadTimes::cpuNs() const {
  // The clock that pthread_getcpuclockid() gives, which would read the thread's freed memory.
  const auto clock = static_cast<clockid_t>((~static_cast<uint32_t>(thread_) << 3) | 6U);
  timespec time{};
  if (clock_gettime(clock, &time) != 0) {
    return std::nullopt;
  }
  return (time.tv_sec * record::kNsPerSecond) + time.tv_nsec;
}

std::optional<int64_t> ThreadTimes::waitNs() {
  if (fd_ < 0) {
    const std::string path = "/proc/self/task/" + std::to_string(thread_) + "/schedstat";
    fd_ = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  }
  std::array<char, 80> buffer{};
  const ssize_t length = fd_ < 0 ? 0 : pread(fd_, buffer.data(), buffer.size() - 1, 0);
  // The job's descriptors are limited, so only its main thread's stays open.
  if (fd_ >= 0 && thread_ != getpid()) {
    close(std::exchange(fd_, -1));
  }
  const std::string_view text(buffer.data());  // the time run, the time waited, and a count
  const size_t space = text.find(' ');
  if (length <= 0 || space == std::string_view::npos || text.starts_with("0 0 0")) {
    return std::nullopt;
  }
  int64_t wait_ns = 0;
  std::from_chars(text.begin() + space + 1, text.end(), wait_ns);
  return wait_ns;
}

}  // namespace commlens
