#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "record/ring.h"

namespace commlens::record {

/// Finds definitions that the ring already holds. It forgets everything when it outgrows its
/// budget, which only means that some get written again. Not thread-safe.
class DefinitionIndex {
 public:
  explicit DefinitionIndex(Ring& ring) : ring_(ring) {}

  /// The cell of the definition known by `key`, with one more user. If there is none, `define()`
  /// makes it, or returns kNoCell.
  template <typename Define>
  uint32_t use(std::string_view key, const Define& define) {
    auto found = entries_.find(key);
    if (found != entries_.end() && ring_[found->second.cell].stamp == found->second.stamp) {
      ++ring_[found->second.cell].definition.users;
      return found->second.cell;
    }
    if (found == entries_.end()) {
      found = add(key);
    }
    const uint32_t cell = define();
    if (cell != kNoCell) {
      found->second = {.cell = cell, .stamp = ring_[cell].stamp};
    }
    return cell;
  }

 private:
  static constexpr size_t kBudgetBytes = size_t{2} << 20;
  static constexpr size_t kEntryOverheadBytes = 96;

  struct Entry {
    uint32_t cell = 0;
    uint64_t stamp = UINT64_MAX;  // a definition's stamp never recurs in its cell
  };
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Entries = std::unordered_map<std::string, Entry, Hash, std::equal_to<>>;

  Entries::iterator add(std::string_view key) {
    if (bytes_ > kBudgetBytes) {
      entries_.clear();
      bytes_ = 0;
    }
    bytes_ += key.size() + kEntryOverheadBytes;
    return entries_.emplace(key, Entry{}).first;
  }

  Ring& ring_;
  Entries entries_;
  size_t bytes_ = 0;
};

}  // namespace commlens::record
