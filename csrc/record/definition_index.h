// Lets the writer store a repeated call, group or name only once.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "record/ring.h"

namespace commlens::record {

inline std::string_view bytesOf(const uint64_t& word) {
  return {reinterpret_cast<const char*>(&word), sizeof(word)};
}

/// Finds definitions that the ring already holds. It forgets everything when it outgrows its
/// budget, which only means that some get written again. Not thread-safe.
class DefinitionIndex {
 public:
  explicit DefinitionIndex(Ring& ring) : ring_(ring) {}

  /// As useStack() wants them.
  uint32_t find(uint64_t hash) { return find(bytesOf(hash)); }
  uint32_t add(uint64_t hash, std::string_view payload, const Ring::Uses& uses) {
    return remember(bytesOf(hash), ring_.define(payload, uses));
  }

  /// The cell of the definition known by `key`, with one more user. If there is none, `define()`
  /// makes it, or returns kNoCell.
  template <typename Define>
  uint32_t use(std::string_view key, const Define& define) {
    const uint32_t found = find(key);
    return found != kNoCell ? found : remember(key, define());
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

  uint32_t find(std::string_view key) {
    const auto found = entries_.find(key);
    if (found == entries_.end() || ring_[found->second.cell].loadStamp() != found->second.stamp) {
      return kNoCell;
    }
    ++ring_[found->second.cell].definition.users;
    return found->second.cell;
  }

  uint32_t remember(std::string_view key, uint32_t cell) {
    if (cell == kNoCell) {
      return cell;
    }
    if (bytes_ > kBudgetBytes) {
      entries_.clear();
      bytes_ = 0;
    }
    const Entry entry{.cell = cell, .stamp = ring_[cell].stamp};
    if (entries_.insert_or_assign(std::string(key), entry).second) {
      bytes_ += key.size() + kEntryOverheadBytes;
    }
    return cell;
  }

  Ring& ring_;
  Entries entries_;
  size_t bytes_ = 0;
};

}  // namespace commlens::record
