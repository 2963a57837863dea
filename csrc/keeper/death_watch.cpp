#include "keeper/death_watch.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <iterator>
#include <optional>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "process/thread_times.h"
#include "record/clock.h"
#include "record/pace.h"

namespace commlens::record {
namespace {

/// What proc_pid_stat(5) says of the process's main thread.
struct ProcessStat {
  bool exiting;
  bool signalled;
  int status;  // as wait() would give it; 0 also where we may not see it
};

/// Null once the process's parent has waited for it.
std::optional<ProcessStat> readStat() {
  constexpr uint64_t kExitingFlag = 0x4;  // the kernel's PF_EXITING and PF_SIGNALED
  constexpr uint64_t kSignalledFlag = 0x400;
  std::array<char, 2048> buffer{};
  if (pread(Handover::kStatFd, buffer.data(), buffer.size() - 1, 0) <= 0) {
    return std::nullopt;
  }
  const std::string line = buffer.data();
  std::istringstream after_name(line.substr(line.rfind(')') + 1));
  const std::vector<std::string> fields{std::istream_iterator<std::string>(after_name), {}};
  const auto field = [&](size_t number) {
    return number - 3 < fields.size() ? std::stoull(fields[number - 3]) : 0;
  };
  const bool kill_is_pending = (field(31) >> (SIGKILL - 1) & 1) != 0;
  return ProcessStat{.exiting = (field(9) & kExitingFlag) != 0,
                     .signalled = (field(9) & kSignalledFlag) != 0 || kill_is_pending,
                     .status = static_cast<int>(field(52))};
}

/// Whether the process has closed its end of the pipe that is our standard input.
bool lifelineCloses(int within_ms) {
  pollfd lifeline{.fd = STDIN_FILENO, .events = POLLIN};
  return poll(&lifeline, 1, within_ms) > 0;
}

/// The status shows from when the main thread begins to exit until the parent has taken it.
void noteHowItEnded(Header& header) {
  for (int pause_ms = 0;; pause_ms = std::min(pause_ms + 1, 50)) {
    const bool closed = lifelineCloses(pause_ms);
    const std::optional<ProcessStat> stat = readStat();
    if (!stat) {
      return;
    }
    if (stat->exiting && WIFSIGNALED(stat->status)) {
      publish(header.signal, WTERMSIG(stat->status));
      return;
    }
    const bool has_status = stat->exiting && stat->status != 0;
    if (has_status || (closed && !stat->signalled)) {
      // It called _exit() from C, or exec, which also ends its threads and closes the pipe.
      publish(header.exit_code, has_status ? WEXITSTATUS(stat->status) : kUnknownExitCode);
      publish(header.state, ProcessState::kExited);
      return;
    }
    if (closed && stat->exiting) {
      return;
    }
  }
}

void awaitDeath(const Storage& record) {
  auto& header = *reinterpret_cast<Header*>(record.data());
  ThreadTimes times(gettid());
  const std::optional<int64_t> waited_before_ns = times.waitNs();
  const bool died = pthread_mutex_lock(&record.handover().alive) == EOWNERDEAD;
  const int64_t noticed_ns = nowNs();
  if (!died || header.state == ProcessState::kExited) {
    return;
  }
  // It died when this thread was woken, and since then the thread has waited for a CPU. That says
  // nothing if the keeper was suspended along with the job.
  const std::optional<int64_t> waited_ns = times.waitNs();
  const bool was_running = !wasSuspended(noticed_ns - header.heartbeat_ns, header.beat_period_ns);
  const int64_t woken_ns =
      waited_ns && was_running ? noticed_ns - (*waited_ns - waited_before_ns.value_or(0)) : 0;
  publish(header.ended_after_ns, std::max(woken_ns, header.heartbeat_ns));
  publish(header.ended_before_ns, noticed_ns);
  noteHowItEnded(header);
}

}  // namespace

std::future<void> watchForDeath(const Storage& record) {
  std::packaged_task<void()> watch([&record] { awaitDeath(record); });
  std::future<void> noted = watch.get_future();
  std::thread([&record, watch = std::move(watch)]() mutable {
    watch();
    record.handover().wakeKeeper();
  }).detach();
  return noted;
}

}  // namespace commlens::record
