#include "process/group.h"

#include <utility>

#include "process/fork.h"

namespace commlens {

Group::Group(record::Group fields, uint64_t prior_ops)
    : fields_(std::move(fields)), packed_(record::packGroup(fields_)), collectives_(prior_ops) {}

[[gnu::hot]] std::optional<uint64_t> Group::takeSeq(const SequenceKey& sequence_key) {
  if (sequence_key.kind == SequenceKind::kCollective) {
    return ++collectives_;
  }
  const std::scoped_lock lock(forkSafeMutex<Group>());
  if (messages_.size() >= kMaxSequences && !messages_.contains(sequence_key)) {
    return std::nullopt;
  }
  return ++messages_[sequence_key];
}

bool Group::returnSeq(const SequenceKey& sequence_key, uint64_t seq) {
  if (sequence_key.kind == SequenceKind::kCollective) {
    return collectives_.compare_exchange_strong(seq, seq - 1);
  }
  const std::scoped_lock lock(forkSafeMutex<Group>());
  uint64_t& count = messages_.at(sequence_key);
  if (count != seq) {
    return false;
  }
  --count;
  return true;
}

}  // namespace commlens
