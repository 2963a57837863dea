#include "record/storage.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace commlens::record {

std::unique_ptr<Storage> Storage::inMemory(size_t limit_bytes) {
  std::unique_ptr<Storage> storage(new Storage(limit_bytes));
  storage->map(MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE);
  return storage;
}

std::unique_ptr<Storage> Storage::inFile(const std::filesystem::path& path, size_t limit_bytes) {
  std::unique_ptr<Storage> storage(new Storage(limit_bytes));
  std::filesystem::create_directories(path.parent_path());
  const auto hidden = path.parent_path() / ("." + path.filename().string());
  // O_EXCL, since truncating a record that is in use would be a SIGBUS in its writer.
  storage->fd_ = open(hidden.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (storage->fd_ < 0) {
    throw std::system_error(errno, std::generic_category());
  }
  storage->path_ = path;
  storage->hidden_path_ = hidden;
  storage->map(MAP_SHARED);
  return storage;
}

void Storage::map(int flags) {
  void* address = mmap(nullptr, limit_bytes_, PROT_READ | PROT_WRITE, flags, fd_, 0);
  if (address == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category());
  }
  data_ = static_cast<std::byte*>(address);
  madvise(address, limit_bytes_, MADV_DONTFORK);
}

Storage::~Storage() {
  if (data_ != nullptr) {
    munmap(data_, limit_bytes_);
  }
  if (!hidden_path_.empty()) {
    unlink(hidden_path_.c_str());
  }
  abandon();
}

std::error_code Storage::reserve(size_t bytes) {
  if (fd_ < 0 || bytes <= reserved_bytes_) {
    return {};
  }
  const std::scoped_lock lock(reserving_);
  if (bytes > reserved_bytes_) {
    int error = EINTR;
    while (error == EINTR) {
      error = posix_fallocate(fd_, static_cast<off_t>(reserved_bytes_),
                              static_cast<off_t>(bytes - reserved_bytes_));
    }
    if (error != 0) {
      return {error, std::generic_category()};
    }
    reserved_bytes_ = bytes;
  }
  return {};
}

void Storage::populate(size_t from, size_t to) const {
  constexpr int kPopulateWrite = 23;  // from Linux 5.14; earlier ones refuse it, which is harmless
  from -= from % static_cast<size_t>(getpagesize());
  to = std::min<size_t>(to, reserved_bytes_);
  if (from < to) {
    madvise(data_ + from, to - from, kPopulateWrite);
  }
}

void Storage::reveal() {
  if (!hidden_path_.empty()) {
    std::filesystem::rename(hidden_path_, path_);
    hidden_path_.clear();
  }
}

void Storage::abandon() {
  if (fd_ >= 0) {
    close(fd_);
    fd_ = -1;
  }
}

}  // namespace commlens::record
