#include "python/memory.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <string>

namespace commlens::python {
namespace {

/// /proc/self/mem. process_vm_readv would do too, but a seccomp filter may answer that by killing
/// the process, and can be installed at any time. No filter forbids reading a file.
std::atomic<int> memory_fd = -1;

// A child would go on reading its parent's memory.
[[maybe_unused]] const int kClosesAtFork = pthread_atfork(nullptr, nullptr, [] {
  if (const int fd = memory_fd.exchange(-1); fd >= 0) {
    close(fd);
  }
});

bool peek(int fd, uintptr_t address, void* out, size_t bytes) {
  return pread(fd, out, bytes, static_cast<off_t>(address)) == static_cast<ssize_t>(bytes);
}

}  // namespace

Memory::Memory(Access access) {
  if (access == Access::kPeek) {
    pages_ = std::make_unique<std::array<Page, kPages>>();
  }
}

std::optional<Memory> Memory::ofFork(int32_t pid) {
  Memory memory(Access::kPeek);
  const int fd = open(("/proc/" + std::to_string(pid) + "/mem").c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) {
    return std::nullopt;
  }
  memory.fork_ = record::Descriptor(fd);
  return memory;
}

bool Memory::allowPeeking() {
  try {
    if (memory_fd < 0) {
      const record::Descriptor file(open("/proc/self/mem", O_RDONLY | O_CLOEXEC));
      memory_fd = file.above(STDERR_FILENO).release();
    }
  } catch (const std::system_error&) {
    return false;
  }
  const int value = 1;
  int copy = 0;
  return peek(memory_fd, reinterpret_cast<uintptr_t>(&value), &copy, sizeof(copy)) && copy == value;
}

bool Memory::read(const void* address, void* out, size_t bytes) {
  if (!pages_) {
    std::memcpy(out, address, bytes);
    return true;
  }
  auto from = reinterpret_cast<uintptr_t>(address);
  for (auto* to = static_cast<std::byte*>(out); bytes > 0;) {
    const size_t offset = from % kPageBytes;
    const Page* page = fetch(from - offset);
    if (page == nullptr) {
      return false;
    }
    const size_t part = std::min(bytes, kPageBytes - offset);
    to = std::copy_n(page->data() + offset, part, to);
    from += part;
    bytes -= part;
  }
  return true;
}

const Memory::Page* Memory::fetch(uintptr_t address) {
  for (size_t slot = 0; slot < std::min(fetched_, kPages); ++slot) {
    if (addresses_[slot] == address) {
      return &(*pages_)[slot];
    }
  }
  const size_t slot = fetched_ % kPages;
  if (!peek(fork_.get() >= 0 ? fork_.get() : memory_fd.load(), address, (*pages_)[slot].data(),
            kPageBytes)) {
    refresh();
    return nullptr;
  }
  addresses_[slot] = address;
  ++fetched_;
  return &(*pages_)[slot];
}

}  // namespace commlens::python
