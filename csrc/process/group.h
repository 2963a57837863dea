#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>

#include "record/definitions.h"

namespace commlens {

/// Which counter numbers the op.
enum class Lane : uint8_t { kCollective, kSend, kRecv };

/// One of a group's counters. Collectives share one; sends and recvs have one per peer and tag.
struct Counter {
  Lane lane = Lane::kCollective;
  int64_t peer = 0;  // a rank in the group
  int64_t tag = 0;

  auto operator<=>(const Counter&) const = default;
};

/// What we know of a process group, and the numbering of its ops. Any thread may call it.
class Group {
 public:
  /// A job that never reuses a tag would otherwise grow without bound.
  static constexpr size_t kMaxCounters = 65'536;

  Group(record::Group fields, uint64_t prior_ops);

  [[nodiscard]] const record::Group& fields() const { return fields_; }
  [[nodiscard]] const record::Shared& packed() const { return packed_; }
  [[nodiscard]] std::optional<int64_t> globalRank(std::optional<int64_t> group_rank) const {
    return fields_.globalRank(group_rank);
  }

  /// Numbers an op, from 1. Null for a counter beyond the first kMaxCounters.
  std::optional<uint64_t> takeSeq(const Counter& counter);
  /// Undoes takeSeq() unless a later op already has a number, and says whether it did.
  bool returnSeq(const Counter& counter, uint64_t seq);

 private:
  record::Group fields_;
  record::Shared packed_;
  std::atomic<uint64_t> collectives_;
  std::map<Counter, uint64_t> messages_;
};

}  // namespace commlens
