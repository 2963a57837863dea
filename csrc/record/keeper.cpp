#include "record/keeper.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace commlens::record {
namespace {

struct Spawn {
  std::vector<char*> arguments;
  posix_spawn_file_actions_t actions{};
  posix_spawnattr_t attributes{};
};

/// Through a child that ends at once and without SIGCHLD, so that the job's own wait() and signal
/// handlers see nothing. The child shares our memory, since a fork of the job would be slow.
int spawnOrphan(Spawn& spawn) {
  const auto in_child = [](void* given) {
    auto& [arguments, actions, attributes] = *static_cast<Spawn*>(given);
    pid_t pid = 0;
    return posix_spawn(&pid, arguments[0], &actions, &attributes, arguments.data(), environ);
  };
  std::vector<std::byte> stack(size_t{256} << 10);
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // and the keeper leaves them so
  const pid_t child = clone(in_child, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK, &spawn);
  int status = 0;
  const int error = child < 0 || waitpid(child, &status, __WALL) < 0 ? errno : WEXITSTATUS(status);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return error;
}

/// Above the numbers that the keeper's descriptors will have, so that none overwrites another.
Descriptor outOfTheWay(int fd) {
  return Descriptor(fcntl(fd, F_DUPFD_CLOEXEC, Handover::kOwnFd + 1));
}

template <typename Condition>
void awaitKeeper(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + Keeper::kPatience;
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
  const std::array given = {outOfTheWay(theirs.get()), outOfTheWay(storage.recordFd()),
                            outOfTheWay(storage.handoverFd())};

  std::array<std::string, 4> words = {program, path_, std::to_string(storage.limitBytes()),
                                      flush ? std::to_string(static_cast<int>(*flush)) : "auto"};
  Spawn spawn;
  for (std::string& word : words) {
    spawn.arguments.push_back(word.data());
  }
  spawn.arguments.push_back(nullptr);
  posix_spawn_file_actions_init(&spawn.actions);
  posix_spawn_file_actions_adddup2(&spawn.actions, given[0].get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&spawn.actions, given[1].get(), Handover::kRecordFd);
  posix_spawn_file_actions_adddup2(&spawn.actions, given[2].get(), Handover::kOwnFd);
  posix_spawnattr_init(&spawn.attributes);
  // Launchers kill a rank's whole process group.
  posix_spawnattr_setflags(&spawn.attributes, POSIX_SPAWN_SETSID);
  const int error = spawnOrphan(spawn);
  posix_spawnattr_destroy(&spawn.attributes);
  posix_spawn_file_actions_destroy(&spawn.actions);
  if (error != 0) {
    throw std::system_error(error, std::generic_category());
  }
  lifeline_ = checked(fcntl(ours.get(), F_DUPFD_CLOEXEC, Handover::kOwnFd + 1));
}

void Keeper::catchUp() {
  const uint64_t question = ++handover_.asked;
  awaitKeeper([&] { return handover_.answered >= question || handover_.done; });
}

void Keeper::finish(bool keep_file) {
  handover_.unwanted = !keep_file;
  if (const int lifeline = lifeline_.exchange(-1); lifeline >= 0) {
    close(lifeline);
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
