// What the record says of a process that has stopped launching ops, beyond its own stacks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "record/layout.h"
#include "record/stack.h"

namespace commlens::record {

/// What one thread waits for. It is a thread of the recording process, or the main one of another
/// process: a descendant, or the holder of a lock.
struct WaitNote {
  int32_t pid = 0;
  int32_t thread = 0;  // the kernel's id
  BlockedOn blocked_on = BlockedOn::kUnknown;
  std::string target;            // a file's path, a peer's address, or a store's keys
  std::vector<int64_t> awaited;  // pids: the child, a pipe's writers, or a lock's holders
  // The rest is only for another process.
  int32_t parent = 0;
  std::string name;
  std::string state;  // the kernel's letter for it
  int32_t threads = 0;
  int32_t exit_status = 0;
  bool forked = false;  // from the recording process, with no exec on the way
  Stack stack;
};

}  // namespace commlens::record
