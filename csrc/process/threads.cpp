#include "process/threads.h"

#include <unistd.h>

#include <atomic>
#include <fstream>
#include <map>
#include <optional>
#include <utility>

#include "process/fork.h"

namespace commlens {
namespace {

thread_local ThisThread this_thread;
std::atomic<uint64_t> threads_declared = 0;

/// To be used under forkSafeMutex<ThisThread>().
std::map<int32_t, std::string>& threadNames() {
  static auto* names = new std::map<int32_t, std::string>;
  return *names;
}

// The thread that forks is the child's only one.
[[maybe_unused]] const int kForgetsAtFork = pthread_atfork(nullptr, nullptr, [] {
  threadNames().clear();
  this_thread.id = gettid();
  this_thread.known_name.reset();
});

std::string kernelName(int32_t thread) {
  std::string name;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/comm"), name);
  return name;
}

}  // namespace

void nameThread(int32_t thread, std::string name) {
  const std::scoped_lock lock(forkSafeMutex<ThisThread>());
  threadNames()[thread] = std::move(name);
}

void declareThisThread(std::string name, std::shared_ptr<const record::Stack> starter) {
  // gevent's threads all are the main one to the kernel.
  if (gettid() != getpid()) {
    nameThread(gettid(), std::move(name));
    this_thread.starter = std::move(starter);
    ++threads_declared;
  }
}

uint64_t threadsDeclared() {
  return threads_declared;
}

std::string threadName(int32_t thread) {
  {
    const std::scoped_lock lock(forkSafeMutex<ThisThread>());
    if (const auto found = threadNames().find(thread); found != threadNames().end()) {
      return found->second;
    }
  }
  if (thread == getpid()) {
    return "MainThread";
  }
  const std::string name = kernelName(thread);
  return name.empty() || name == kernelName(getpid()) ? std::to_string(thread) : name;
}

ThisThread::~ThisThread() {
  const std::scoped_lock lock(forkSafeMutex<ThisThread>());
  threadNames().erase(id);
}

const Label& ThisThread::findName() {
  return known_name.emplace(threadName(id));
}

[[gnu::hot]] ThisThread& thisThread() {
  return this_thread;
}

}  // namespace commlens
