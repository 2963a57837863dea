// What the job's threads are called, and who started them. Any thread may call these.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "process/caller.h"

namespace commlens {

/// Gives a running thread, by the kernel's id, the name that Python has for it.
void nameThread(int32_t thread, std::string name);
/// The same for the calling thread, until it ends. `starter` is where it was started.
void declareThisThread(std::string name, std::shared_ptr<const record::Stack> starter);

/// How many threads have declared themselves.
[[nodiscard]] uint64_t threadsDeclared();

/// Python's name; else the kernel's, as torch gives its threads; else the id.
[[nodiscard]] std::string threadName(int32_t thread);
[[nodiscard]] const Label& thisThreadName();
/// Null if it isn't known.
[[nodiscard]] const record::Stack* thisThreadStarter();

}  // namespace commlens
