// Process groups, and the sequence numbers by which ops are matched across ranks.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>

#include "record/definitions.h"

namespace commlens {

/// Collectives, sends and recvs are numbered in separate sequences.
enum class SequenceKind : uint8_t { kCollective, kSend, kRecv };

/// Names one of a group's sequences of ops. Its collectives are one sequence, and its sends and its
/// recvs have one for each peer and tag.
struct SequenceKey {
  SequenceKind kind = SequenceKind::kCollective;
  int64_t peer = 0;  // a rank in the group
  int64_t tag = 0;

  auto operator<=>(const SequenceKey&) const = default;
};

/// What we know of a process group, and the numbering of its ops. Any thread may call it.
class Group {
 public:
  /// A job that never reuses a tag would otherwise grow without bound.
  static constexpr size_t kMaxSequences = 65'536;

  Group(record::Group fields, uint64_t prior_ops);

  [[nodiscard]] const record::Group& fields() const { return fields_; }
  [[nodiscard]] const record::Shared& packed() const { return packed_; }
  [[nodiscard]] std::optional<int64_t> globalRank(std::optional<int64_t> group_rank) const {
    return fields_.globalRank(group_rank);
  }

  /// Numbers an op, from 1. Null in a sequence beyond the first kMaxSequences.
  std::optional<uint64_t> takeSeq(const SequenceKey& sequence_key);
  /// Undoes takeSeq() unless a later op already has a number, and says whether it did.
  bool returnSeq(const SequenceKey& sequence_key, uint64_t seq);

 private:
  record::Group fields_;
  record::Shared packed_;
  std::atomic<uint64_t> collectives_;
  std::map<SequenceKey, uint64_t> messages_;
};

}  // namespace commlens
