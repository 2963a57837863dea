// Follows the waits of a process that has stopped launching ops: to a child, a lock or a store.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "python/stack_reader.h"
#include "record/wait_note.h"

namespace commlens::python {

/// Finds out what this process's Python threads wait for, and where its descendants are.
///
/// It runs in the rank, and not in the keeper or in `check`, since Yama lets only an ancestor read
/// a process's memory. The children do nothing for it. For one thread.
class WaitProbe {
 public:
  /// `reader` peeks at this process.
  explicit WaitProbe(StackReader& reader) : reader_(reader) {}

  [[nodiscard]] std::vector<record::WaitNote> look();

 private:
  /// Adds what is at the other end of the pipes or the socket that one of our threads reads.
  void followReads(const std::vector<std::string>& files, record::WaitNote& note);

  StackReader& reader_;
  std::vector<record::WaitNote> descendants_;
  std::multimap<std::string, int32_t> writers_;  // by pipe
  bool knows_writers_ = false;
  // By socket, in this look and in the last. A peer never changes, and its table is slow to read.
  std::map<std::string, std::string> peers_;
  std::map<std::string, std::string> last_peers_;
};

}  // namespace commlens::python
