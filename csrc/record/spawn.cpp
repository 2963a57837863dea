#include "record/spawn.h"

#include <sched.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <memory>
#include <system_error>
#include <thread>

#include "record/background.h"

namespace commlens::record {
namespace {

constexpr int kStillStarting = -1;

struct Spawn {
  std::vector<char*> arguments;
  posix_spawn_file_actions_t actions{};
  posix_spawnattr_t attributes{};
  bool parent_stays = false;
  std::atomic<int> error = kStillStarting;
};

/// Then an orphan would become this process's own child, and its wait() would wait for it.
bool adoptsOrphans() {
  int is_subreaper = 0;
  prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper);
  return is_subreaper != 0 || getpid() == 1;
}

/// The program's parent. It sends no SIGCHLD when it ends, and so a plain wait() passes it over.
/// The program can't be such a child itself, since exec makes any process an ordinary one.
int beParent(void* given) {
  Spawn& spawn = *static_cast<Spawn*>(given);
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // it must not keep the job's memory from being freed
  pid_t pid = 0;
  const int error = posix_spawn(&pid, spawn.arguments[0], &spawn.actions, &spawn.attributes,
                                spawn.arguments.data(), environ);
  if (error == 0 && spawn.parent_stays) {
    spawn.error = 0;
    waitpid(pid, nullptr, 0);
  }
  return error;
}

/// The parent shares our memory, since a fork of the job would be slow, and the calling thread
/// stands still until it has ended. One that stays must hold no copy of the job's sockets.
int runParent(Spawn& spawn) {
  std::vector<std::byte> stack(size_t{256} << 10);
  const int flags = CLONE_VM | CLONE_VFORK | (spawn.parent_stays ? CLONE_FILES : 0);
  const pid_t parent = clone(beParent, stack.data() + stack.size(), flags, &spawn);
  int status = 0;
  return parent < 0 || waitpid(parent, &status, __WALL) < 0 ? errno : WEXITSTATUS(status);
}

}  // namespace

void spawnDetached(std::vector<std::string> command, const std::map<int, int>& descriptors) {
  const auto spawn = std::make_shared<Spawn>();
  spawn->parent_stays = adoptsOrphans();
  for (std::string& word : command) {
    spawn->arguments.push_back(word.data());
  }
  spawn->arguments.push_back(nullptr);
  posix_spawn_file_actions_init(&spawn->actions);
  for (const auto& [theirs, ours] : descriptors) {
    posix_spawn_file_actions_adddup2(&spawn->actions, ours, theirs);
  }
  posix_spawnattr_init(&spawn->attributes);
  posix_spawnattr_setflags(&spawn->attributes, POSIX_SPAWN_SETSID);

  std::thread([spawn] {
    becomeBackgroundThread("commlens-spawn");  // the program inherits the blocked signals
    spawn->error = runParent(*spawn);
    posix_spawnattr_destroy(&spawn->attributes);
    posix_spawn_file_actions_destroy(&spawn->actions);
  }).detach();
  while (spawn->error == kStillStarting) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  if (spawn->error != 0) {
    throw std::system_error(spawn->error, std::generic_category());
  }
}

}  // namespace commlens::record
