#include "python/wait_probe.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "process/proc_files.h"

namespace commlens::python {
namespace {

using record::BlockedOn;
using record::WaitNote;

/// As many as a pool with a worker for each core of a large host.
constexpr size_t kMostDescendants = 256;
/// Many can share a lock, and a few of them are enough to start from.
constexpr size_t kMostHolders = 8;

/// Library code whose wait no system call shows, and the local variable that says what it is for.
struct KnownWait {
  std::string_view path;  // how a frame's begins, from the package's name on
  std::string_view variable;
  std::string_view suffix;
  BlockedOn blocked_on;
};
constexpr auto kKnownWaits = std::to_array<KnownWait>({
    {"commlens/capture/unseen.py", "store_keys", "", BlockedOn::kStore},
    {"filelock/", "lock_filename", "", BlockedOn::kFileLock},
    {"torch/utils/file_baton.py", "build_directory", "/lock", BlockedOn::kFileLock},
});

void noteKnownWait(StackReader& reader, Thread thread, const Lines& lines, WaitNote& note) {
  const std::span inner(lines.begin(), std::ranges::find_if(lines, [](const Line& line) {
                          return !line.in->function->in_library;
                        }));
  for (const KnownWait& known : kKnownWaits) {
    const auto first = std::ranges::find_if(
        inner, [&](const Line& line) { return line.in->function->path.starts_with(known.path); });
    for (const Line& line : std::span(first, inner.end())) {
      if (const std::optional<std::string> text = reader.variable(thread, line, known.variable)) {
        note.blocked_on = known.blocked_on;
        note.target = *text + std::string(known.suffix);
        return;
      }
    }
  }
}

bool isPoll(int64_t number) {
#ifdef SYS_poll  // newer architectures have only the other
  return number == SYS_poll || number == SYS_ppoll;
#else
  return number == SYS_ppoll;
#endif
}

void noteSystemCall(const proc::SystemCall& call, WaitNote& note) {
  const auto first = static_cast<int32_t>(call.arguments[0]);
  const auto second = static_cast<int32_t>(call.arguments[1]);
  const auto on_file = [&](BlockedOn blocked_on) {
    note.blocked_on = blocked_on;
    note.target = proc::fileOf(note.pid, first);
  };
  const auto on_child = [&](int32_t pid) {
    note.blocked_on = BlockedOn::kChild;
    note.awaited.assign(pid > 0 ? 1 : 0, pid);
  };
  switch (call.number) {
    case SYS_wait4:
      on_child(first);
      break;
    case SYS_waitid:
      on_child(first == P_PID ? second : 0);
      break;
    case SYS_flock:
      on_file(BlockedOn::kFileLock);
      break;
    case SYS_fcntl:
      if (second == F_SETLKW || second == F_OFD_SETLKW) {
        on_file(BlockedOn::kFileLock);
      }
      break;
    case SYS_read:
    case SYS_readv:
    case SYS_pread64:
    case SYS_recvfrom:
    case SYS_recvmsg:
      on_file(BlockedOn::kRead);
      break;
    case SYS_write:
    case SYS_writev:
    case SYS_pwrite64:
    case SYS_sendto:
    case SYS_sendmsg:
      on_file(BlockedOn::kWrite);
      break;
    case SYS_futex:
      // A wait with a timeout, such as one for the GIL, ends by itself.
      if (call.arguments[3] == 0) {
        const bool is_private = (second & FUTEX_PRIVATE_FLAG) != 0;
        note.blocked_on = is_private ? BlockedOn::kThreadLock : BlockedOn::kSharedLock;
      }
      break;
    case SYS_epoll_pwait:
#ifdef SYS_epoll_wait
    case SYS_epoll_wait:
#endif
      note.blocked_on = BlockedOn::kPoll;
      break;
    default:
      note.blocked_on = isPoll(call.number) ? BlockedOn::kPoll : BlockedOn::kUnknown;
  }
}

/// The files from which a thread of this process waits to read, if it is in poll().
std::vector<std::string> polledFiles(Memory& memory, const proc::SystemCall& call) {
  std::vector<pollfd> polled(isPoll(call.number) ? std::min(call.arguments[1], kMostDescendants)
                                                 : 0);
  std::vector<std::string> files;
  memory.refresh();
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is the call's argument
  if (memory.read(reinterpret_cast<const void*>(call.arguments[0]), polled.data(),
                  polled.size() * sizeof(pollfd))) {
    for (const pollfd& each : polled) {
      if ((each.events & POLLIN) != 0) {
        files.push_back(proc::fileOf(getpid(), each.fd));
      }
    }
  }
  return files;
}

/// A fork has the interpreter at the addresses that we have, so our own reader can follow it.
void noteForkedStack(WaitNote& note) {
  std::optional<Memory> memory = Memory::ofFork(note.pid);
  if (!memory) {
    return;
  }
  StackReader reader(std::move(*memory));
  const std::vector<Thread> threads = reader.threads();
  if (const auto lines = threads.empty() ? std::nullopt : reader.peek(threads.front())) {
    pushLines(note.stack, *lines);
    noteKnownWait(reader, threads.front(), *lines, note);
  }
}

WaitNote noteOfProcess(int32_t pid, const proc::Stat& stat, bool forked) {
  WaitNote note{.pid = pid,
                .thread = pid,
                .parent = stat.parent,
                .name = stat.name,
                .state = {stat.state},
                .threads = stat.threads,
                .exit_status = stat.state == 'Z' ? stat.exit_status : 0,
                .forked = forked};
  if (const std::optional<proc::SystemCall> call = proc::systemCallOf(pid, pid)) {
    noteSystemCall(*call, note);
  }
  if (forked) {
    noteForkedStack(note);
  }
  return note;
}

/// Children come before grandchildren.
std::vector<WaitNote> noteDescendants() {
  std::vector<WaitNote> notes;
  const auto add_children = [&](int32_t parent, bool forked) {
    for (const int32_t pid : proc::childrenOf(parent)) {
      const auto stat = notes.size() < kMostDescendants ? proc::statOf(pid) : std::nullopt;
      if (stat && stat->signals_its_end) {  // as the keeper's parent doesn't
        notes.push_back(noteOfProcess(pid, *stat, forked && stat->forked));
      }
    }
  };
  add_children(getpid(), true);
  for (size_t next = 0; next < notes.size() && notes.size() < kMostDescendants; ++next) {
    add_children(notes[next].pid, notes[next].forked);
  }
  return notes;
}

/// Finds who holds the locks that these wait for, and adds a note for each process that has none.
void followLocks(std::vector<WaitNote>& notes) {
  std::map<std::string, std::vector<int32_t>> holders;  // by path, since workers wait for the same
  for (WaitNote& note : notes) {
    if (note.blocked_on == BlockedOn::kFileLock && !note.target.empty()) {
      const auto [found, is_new] = holders.try_emplace(note.target);
      if (is_new) {
        found->second = proc::lockHoldersOf(note.pid, note.target);
        found->second.resize(std::min(found->second.size(), kMostHolders));
      }
      note.awaited.assign(found->second.begin(), found->second.end());
    }
  }
  for (const auto& [path, pids] : holders) {
    for (const int32_t pid : pids) {
      const bool is_known = pid == getpid() || std::ranges::count(notes, pid, &WaitNote::pid) > 0;
      if (const auto stat = is_known ? std::nullopt : proc::statOf(pid)) {
        // It may be anybody's, so nothing is read of it that ps wouldn't show.
        notes.push_back({.pid = pid, .thread = pid, .name = stat->name, .state = {stat->state}});
      }
    }
  }
}

}  // namespace

std::vector<WaitNote> WaitProbe::look() {
  if (!proc::isOurs()) {
    return {};
  }
  descendants_ = noteDescendants();
  writers_.clear();
  knows_writers_ = false;
  last_peers_ = std::exchange(peers_, {});

  std::vector<WaitNote> notes;
  for (const Thread thread : reader_.threads()) {
    WaitNote note{.pid = getpid(), .thread = thread.id};
    const std::optional<proc::SystemCall> call = proc::systemCallOf(note.pid, thread.id);
    if (call) {
      noteSystemCall(*call, note);
    }
    noteKnownWait(reader_, thread, reader_.peek(thread).value_or(Lines{}), note);
    if (note.blocked_on == BlockedOn::kRead) {
      followReads({note.target}, note);
    } else if (call && note.blocked_on == BlockedOn::kPoll) {
      followReads(polledFiles(reader_.memory(), *call), note);
    }
    // Most idle threads wait for a lock of the process's own, which leads nowhere.
    if (note.blocked_on != BlockedOn::kUnknown && note.blocked_on != BlockedOn::kThreadLock) {
      notes.push_back(std::move(note));
    }
  }
  std::ranges::move(std::exchange(descendants_, {}), std::back_inserter(notes));
  followLocks(notes);
  return notes;
}

void WaitProbe::followReads(const std::vector<std::string>& files, WaitNote& note) {
  if (files.size() == 1 && files.front().starts_with("socket:")) {
    const auto last = last_peers_.find(files.front());
    std::string& peer = peers_[files.front()];
    peer = last != last_peers_.end() ? last->second : proc::peerOf(files.front());
    if (!peer.empty()) {
      note.blocked_on = BlockedOn::kPeer;
      note.target = peer;
    }
    return;
  }
  if (!std::exchange(knows_writers_, true)) {
    for (const WaitNote& descendant : descendants_) {
      for (std::string& pipe : proc::pipesWrittenBy(descendant.pid)) {
        writers_.emplace(std::move(pipe), descendant.pid);
      }
    }
  }
  for (const std::string& file : files) {
    for (auto [writer, end] = writers_.equal_range(file); writer != end; ++writer) {
      if (std::ranges::count(note.awaited, writer->second) == 0) {
        note.awaited.push_back(writer->second);
      }
    }
  }
}

}  // namespace commlens::python
