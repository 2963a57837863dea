// What the job's threads are called, and who started them. Any thread may call these.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "process/caller.h"

namespace commlens {

/// What an op or a range needs to know of its thread, which alone uses it. It is one object, since
/// a shared library pays a call for each thread-local variable that it looks up.
struct ThisThread {
  ThisThread() = default;
  ThisThread(const ThisThread&) = delete;
  ThisThread& operator=(const ThisThread&) = delete;
  ~ThisThread();

  /// As threadName() gave it at the first call.
  [[nodiscard]] const Label& name() { return known_name ? *known_name : findName(); }

  int32_t id = gettid();
  bool runs_steps = false;  // it has ended one; what other threads wait for holds no step up
  uint64_t activity = 0;    // how many ops and backward passes it has started
  std::shared_ptr<const Label> region;
  std::optional<Label> module;  // that it is unsharding, or reducing the gradients of
  std::optional<Label> known_name;
  std::shared_ptr<const record::Stack> starter;  // where it was started, if that is known

 private:
  const Label& findName();
};

[[nodiscard]] ThisThread& thisThread();

/// Gives a running thread, by the kernel's id, the name that Python has for it.
void nameThread(int32_t thread, std::string name);
/// The same for the calling thread, until it ends. `starter` is where it was started.
void declareThisThread(std::string name, std::shared_ptr<const record::Stack> starter);

/// How many threads have declared themselves.
[[nodiscard]] uint64_t threadsDeclared();

/// Python's name; else the kernel's, as torch gives its threads; else the id.
[[nodiscard]] std::string threadName(int32_t thread);

}  // namespace commlens
