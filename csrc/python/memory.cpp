#include "python/memory.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstring>
#include <vector>

namespace commlens::python {
namespace {

bool peek(uintptr_t address, void* out, size_t bytes) {
  const iovec local{.iov_base = out, .iov_len = bytes};
  // NOLINTNEXTLINE(performance-no-int-to-ptr): only the kernel follows it
  const iovec remote{.iov_base = reinterpret_cast<void*>(address), .iov_len = bytes};
  return process_vm_readv(gettid(), &local, 1, &remote, 1, 0) == static_cast<ssize_t>(bytes);
}

bool tryPeek() {
  const int value = 1;
  int copy = 0;
  return peek(reinterpret_cast<uintptr_t>(&value), &copy, sizeof(copy)) && copy == value;
}

/// A seccomp filter may answer the call by killing the process, so a child makes it first. The
/// child shares our memory, which is therefore not copied, and its end sends no signal.
bool childSurvivesPeek() {
  const auto child = [](void* /*unused*/) {
    const rlimit no_core{.rlim_cur = 1, .rlim_max = 1};  // 1 also stops a dump to a pipe
    setrlimit(RLIMIT_CORE, &no_core);
    return static_cast<int>(!tryPeek());
  };
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  std::vector<std::max_align_t> stack((size_t{64} << 10) / sizeof(std::max_align_t));
  const int pid = clone(child, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK, nullptr);
  int status = 0;
  const bool exited = pid > 0 && waitpid(pid, &status, __WALL) == pid && WIFEXITED(status);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return exited;
}

}  // namespace

Memory::Memory(Access access) {
  if (access == Access::kPeek) {
    pages_ = std::make_unique<std::array<Page, kPages>>();
  }
}

bool Memory::mayPeek() {
  // By process, since a forked child may have been given a filter.
  static std::atomic<int> allowed_in = 0;
  static std::atomic<int> refused_in = 0;
  const int process = getpid();
  if (allowed_in != process && refused_in != process) {
    const bool allowed = (prctl(PR_GET_SECCOMP) <= 0 || childSurvivesPeek()) && tryPeek();
    (allowed ? allowed_in : refused_in) = process;
  }
  return allowed_in == process;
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
  if (!peek(address, (*pages_)[slot].data(), kPageBytes)) {
    refresh();
    return nullptr;
  }
  addresses_[slot] = address;
  ++fetched_;
  return &(*pages_)[slot];
}

}  // namespace commlens::python
