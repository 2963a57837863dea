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

namespace commlens::record {
namespace {

constexpr int kTickMs = 50;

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
  using Clock = std::chrono::steady_clock;
  Handover& handover = record.handover();
  auto& live = *reinterpret_cast<Header*>(record.data());
  const auto is_finished = [&] {
    return std::atomic_ref(live.state) == ProcessState::kExited || handover.unwanted;
  };
  const std::future<void> death = watchForDeath(record);
  RecordCopy copy(record, path, flush);
  auto due = Clock::now() + copy.period();
  for (bool over = false;;) {
    const uint64_t asked = handover.asked;
    over = over || is_finished();
    try {
      if (!over) {
        copy.reserveAhead();
      }
      if (over || asked != handover.answered || Clock::now() >= due) {
        due = Clock::now() + copy.period();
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
    // The pipe only wakes us. A job may close it with all its descriptors, and go on.
    const int patience_ms = lifelineCloses(kTickMs) && !is_finished() ? kTickMs : 0;
    over = death.wait_for(std::chrono::milliseconds(patience_ms)) == std::future_status::ready;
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
