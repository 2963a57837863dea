// Per-op totals that cover the whole run, also once old events have been overwritten.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "record/definitions.h"
#include "record/ring.h"

namespace commlens::record {

/// Finds the cells that count a run's events after these are gone. They stay for good, so they may
/// take a sixteenth of the ring; the groups beyond that are counted together. Not thread-safe.
class Totals {
 public:
  explicit Totals(Ring& ring) : ring_(ring) {}

  /// `use_group` gives the group's definition, with one more user.
  template <typename UseGroup>
  uint32_t cellFor(const Call& call, const Shared* group, const UseGroup& use_group) {
    if (const auto found = find(call, group); found != cells_.end()) {
      return found->second;
    }
    if (group != nullptr && makeRoom(*group)) {
      return add(use_group());
    }
    const auto found = find(call, nullptr);
    return found != cells_.end() ? found->second : add(kNoCell);
  }

 private:
  using Key = std::pair<uint64_t, std::string>;  // the group's hash, and the packed op and backend
  using Cells = std::map<Key, uint32_t>;

  /// Leaves the key for add().
  Cells::iterator find(const Call& call, const Shared* group);
  bool makeRoom(const Shared& group);
  uint32_t add(uint32_t group);

  Ring& ring_;
  Cells cells_;
  Key key_;
  size_t bytes_ = 0;
};

/// Brings a total up to date with an event whose stamp has changed.
void recount(TotalBody& total, const EventBody& event, uint64_t before, uint64_t after);

}  // namespace commlens::record
