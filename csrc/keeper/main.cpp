// commlens-keeper PATH LIMIT_BYTES FLUSH: keeps one record's file until its process has ended.
// record/keeper.h starts it, with every signal blocked, and says why it is a process of its own.
#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "keeper/death_watch.h"
#include "keeper/record_copy.h"
#include "record/clock.h"

namespace commlens::record {
namespace {

/// Returns at that time, or once somebody has called Handover::wakeKeeper().
void sleepUntil(Handover& handover, int64_t due_ns) {
  const timespec due{.tv_sec = due_ns / kNsPerSecond, .tv_nsec = due_ns % kNsPerSecond};
  sem_clockwait(&handover.wake, CLOCK_MONOTONIC, &due);
  while (sem_trywait(&handover.wake) == 0) {
  }
}

/// Whoever reads the job's output, or waits for its sockets to close, must not wait for us.
void letGoOfTheJob() {
  const int nowhere = checked(open("/dev/null", O_WRONLY));
  dup2(nowhere, STDOUT_FILENO);
  dup2(nowhere, STDERR_FILENO);
  std::vector<int> inherited;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    inherited.push_back(std::stoi(entry.path().filename()));
  }
  for (const int fd : inherited) {
    if (fd > Handover::kLastFd) {
      close(fd);
    }
  }
  std::filesystem::current_path("/");
}

void keep(const Storage& record, const std::filesystem::path& path, std::optional<bool> flush) {
  Handover& handover = record.handover();
  auto& live = *reinterpret_cast<Header*>(record.data());
  const std::future<void> death = watchForDeath(record);
  RecordCopy copy(record, path, flush);
  int64_t due_ns = nowNs() + nanoseconds(copy.period());
  for (;;) {
    const uint64_t asked = handover.asked;
    const bool over = std::atomic_ref(live.state) == ProcessState::kExited || handover.unwanted ||
                      death.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    const bool is_due = over || asked != handover.answered || nowNs() >= due_ns;
    if (is_due) {
      due_ns = nowNs() + nanoseconds(copy.period());
    }
    try {
      if (!over) {
        copy.reserveAhead();
      }
      if (is_due) {
        copy.update(over ? Keeping::kFinal : Keeping::kLive);
        handover.error = 0;
      }
    } catch (const std::system_error& error) {
      handover.error = error.code().value();  // and it is tried again
    }
    handover.answered = asked;
    if (over) {
      break;
    }
    sleepUntil(handover, due_ns);
  }
  if (handover.unwanted) {
    std::filesystem::remove(path);
  }
}

int run(std::span<char*> arguments) {
  if (arguments.size() != 4) {
    return 2;
  }
  const std::string flush = arguments[3];
  const Storage record(std::stoull(arguments[2]), Descriptor(Handover::kRecordFd),
                       Descriptor(Handover::kOwnFd));
  try {
    const auto path = std::filesystem::absolute(arguments[1]);
    letGoOfTheJob();
    keep(record, path, flush == "auto" ? std::nullopt : std::optional(flush == "1"));
  } catch (const std::system_error& error) {
    record.handover().error = error.code().value();
  }
  record.handover().done = true;
  std::_Exit(0);  // the other thread may still be using the record
}

}  // namespace
}  // namespace commlens::record

int main(int count, char** arguments) {
  try {
    return commlens::record::run({arguments, static_cast<size_t>(count)});
  } catch (const std::exception&) {
    return 1;
  }
}
