#include "record/keeper.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <string>
#include <thread>
#include <utility>

#include "record/spawn.h"

namespace commlens::record {
namespace {

/// Above the numbers that the keeper's descriptors will have, so that none overwrites another.
Descriptor outOfTheWay(int fd) {
  return Descriptor(fcntl(fd, F_DUPFD_CLOEXEC, Handover::kLastFd + 1));
}

template <typename Condition>
void awaitKeeper(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + Keeper::kTimeout;
  while (!condition() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
}

}  // namespace

Keeper::Keeper(const std::filesystem::path& program, const Storage& storage,
               std::filesystem::path path, std::optional<bool> flush)
    : handover_(storage.handover()), path_(std::move(path)) {
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC));
  const Descriptor theirs(ends[0]);
  const Descriptor ours(ends[1]);
  // Without /proc the keeper can't tell which signal killed us, and does the rest.
  const int stat = open("/proc/self/stat", O_RDONLY | O_CLOEXEC);
  const Descriptor status(stat >= 0 ? stat : open("/dev/null", O_RDONLY | O_CLOEXEC));
  const std::array given = {outOfTheWay(theirs.get()), outOfTheWay(storage.recordFd()),
                            outOfTheWay(storage.handoverFd()), outOfTheWay(status.get())};
  spawnDetached({program, path_, std::to_string(storage.limitBytes()),
                 flush ? std::to_string(static_cast<int>(*flush)) : "auto"},
                {{STDIN_FILENO, given[0].get()},
                 {Handover::kRecordFd, given[1].get()},
                 {Handover::kOwnFd, given[2].get()},
                 {Handover::kStatFd, given[3].get()}});
  lifeline_ = outOfTheWay(ours.get()).release();
}

void Keeper::catchUp() {
  const uint64_t question = ++handover_.asked;
  handover_.wakeKeeper();
  awaitKeeper([&] { return handover_.answered >= question || handover_.done; });
}

void Keeper::finish(bool keep_file) {
  handover_.unwanted = !keep_file;
  if (const int lifeline = lifeline_.exchange(-1); lifeline >= 0) {
    close(lifeline);
    handover_.wakeKeeper();
    awaitKeeper([&] { return handover_.done.load(); });
  }
}

void Keeper::abandon() {
  close(lifeline_.exchange(-1));
}

std::error_code Keeper::trouble() const {
  pollfd lifeline{.fd = lifeline_};
  const bool gone = poll(&lifeline, 1, 0) > 0 && (lifeline.revents & POLLERR) != 0;
  const int error = handover_.error;
  return {error == 0 && gone && !handover_.done ? EOWNERDEAD : error, std::generic_category()};
}

}  // namespace commlens::record
