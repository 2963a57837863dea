#pragma once

#include <cstdint>
#include <string>

namespace commlens::record {

/// What the job tells us about this process's place in it.
struct World {
  int64_t rank = 0;
  int64_t size = 1;
  std::string rendezvous;    // where the ranks met: the same on all ranks of an attempt
  int64_t restart = 0;       // how often the launcher has restarted its workers
  bool late_import = false;  // a world existed before the hook did

  bool operator==(const World&) const = default;
};

/// Who wrote a record, and on which clock.
struct Identity {
  std::string file_name;  // unique to this record
  std::string packed;
};

[[nodiscard]] Identity identifyThisProcess(const World& world);

}  // namespace commlens::record
