// Reads back the cells of a writer that is at rest.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "record/writer.h"

namespace commlens::record {

class RecordView {
 public:
  explicit RecordView(const Writer& writer) : data_(writer.storage().data()) {}

  [[nodiscard]] const Header& header() const { return *reinterpret_cast<const Header*>(data_); }

  [[nodiscard]] std::span<const Cell> cells() const {
    return {reinterpret_cast<const Cell*>(data_ + kHeaderBytes), header().cells};
  }

  /// Oldest first.
  [[nodiscard]] std::vector<Cell> all(Kind kind) const {
    std::vector<Cell> found;
    std::ranges::copy_if(cells(), std::back_inserter(found),
                         [&](const Cell& cell) { return cell.kind() == kind; });
    std::ranges::sort(found, {}, &Cell::number);
    return found;
  }

  /// Empty unless a whole definition starts at `index`.
  [[nodiscard]] std::string payload(uint32_t index) const {
    if (index >= cells().size() || cells()[index].kind() != Kind::kDefinition) {
      return {};
    }
    const DefinitionBody& head = cells()[index].definition;
    std::string bytes(head.payload.begin(), head.payload.end());
    for (uint32_t next = head.next; next != kNoCell; next = cells()[next].continuation.next) {
      if (cells()[next].kind() != Kind::kContinuation) {
        return {};
      }
      const auto& part = cells()[next].continuation.payload;
      bytes.append(part.begin(), part.end());
    }
    return bytes.substr(0, head.length);
  }

 private:
  const std::byte* data_;
};

inline Status statusOf(const Cell& cell) {
  return kStatusBits.get<Status>(cell.stamp);
}

inline bool has(const Cell& cell, Moment moment) {
  return hasMomentBit(moment).get<bool>(cell.stamp);
}

}  // namespace commlens::record
