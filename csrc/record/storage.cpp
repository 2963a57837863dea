#include "record/storage.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

namespace commlens::record {

std::error_code allocate(int fd, size_t from, size_t to) {
  rlimit limit{};
  int error = getrlimit(RLIMIT_FSIZE, &limit) == 0 && to > limit.rlim_cur ? EFBIG : EINTR;
  while (error == EINTR) {
    error = posix_fallocate(fd, static_cast<off_t>(from), static_cast<off_t>(to - from));
  }
  return {error, std::generic_category()};
}

std::unique_ptr<Storage> Storage::inMemory(size_t limit_bytes) {
  return std::make_unique<Storage>(limit_bytes, Descriptor(), Descriptor());
}

std::unique_ptr<Storage> Storage::shared(size_t limit_bytes) {
  // In place of a standard stream that the job has closed, the record would get what it prints.
  const auto make = [](const char* name) {
    return Descriptor(memfd_create(name, MFD_CLOEXEC)).above(STDERR_FILENO);
  };
  Descriptor record = make("commlens");
  Descriptor handover = make("commlens-handover");
  if (const auto error = allocate(handover.get(), 0, Handover::bytesFor(limit_bytes))) {
    throw std::system_error(error);
  }
  auto storage = std::make_unique<Storage>(limit_bytes, std::move(record), std::move(handover));
  checked(sem_init(&storage->handover().wake, /*pshared=*/1, 0));
  return storage;
}

Storage::Storage(size_t limit_bytes, Descriptor record, Descriptor handover)
    : limit_bytes_(limit_bytes),
      record_fd_(std::move(record)),
      handover_fd_(std::move(handover)),
      record_(map(record_fd_.get(), limit_bytes)),
      handover_(map(handover_fd_.get(), Handover::bytesFor(limit_bytes))) {}

Storage::Mapping Storage::map(int fd, size_t bytes) {
  const int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (address == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category());
  }
  madvise(address, bytes, MADV_DONTFORK);
  return {static_cast<std::byte*>(address), {bytes}};
}

void Storage::Unmap::operator()(std::byte* data) const {
  munmap(data, bytes);
}

std::error_code Storage::reserve(size_t bytes) {
  if (const int refusal = handover().refusal; refusal != 0 && bytes > handover().granted_bytes) {
    return {refusal, std::generic_category()};
  }
  if (recordFd() < 0 || bytes <= reserved_bytes_) {
    return {};
  }
  const std::scoped_lock lock(reserving_);
  if (bytes > reserved_bytes_) {
    if (const auto error = allocate(recordFd(), reserved_bytes_, bytes)) {
      return error;
    }
    reserved_bytes_ = bytes;
    handover().wakeKeeper();  // to set disk space aside for what comes next
  }
  return {};
}

void Storage::populate(size_t to) {
  constexpr int kPopulateWrite = 23;  // from Linux 5.14; earlier ones refuse it, which is harmless
  const size_t from = populated_bytes_ - (populated_bytes_ % static_cast<size_t>(getpagesize()));
  to = std::min<size_t>(to, reserved_bytes_);
  if (populated_bytes_ < to) {
    madvise(data() + from, to - from, kPopulateWrite);
    populated_bytes_ = to;
  }
}

void Storage::abandon() {
  record_fd_ = {};
  handover_fd_ = {};
}

}  // namespace commlens::record
