// Calls to the system that throw std::system_error, and descriptors that close themselves.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace commlens::record {

template <typename Result>
Result checked(Result result) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category());
  }
  return result;
}

/// Owns a file descriptor, and closes it.
class Descriptor {
 public:
  Descriptor() = default;
  /// Takes the result of a call that opens one.
  explicit Descriptor(int fd) : fd_(checked(fd)) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) {
      close(fd_);
    }
  }

  /// -1 for none.
  [[nodiscard]] int get() const { return fd_; }
  /// A copy with a higher number than `fd`.
  [[nodiscard]] Descriptor above(int fd) const {
    return Descriptor(fcntl(fd_, F_DUPFD_CLOEXEC, fd + 1));
  }
  [[nodiscard]] int release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

}  // namespace commlens::record
