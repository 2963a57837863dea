#include "nccl/comm.h"

#include <algorithm>
#include <sstream>

#include "process/recorder.h"
#include "record/clock.h"

namespace commlens::nccl {
namespace {

constexpr int64_t kHostNsPerDriftNs = 10'000;  // 100 ppm
constexpr int64_t kClockStepNs = 2000;  // the GPU's clock may tick as seldom as once a microsecond

record::Group fieldsOf(uint64_t id, const char* name, int size) {
  std::ostringstream hex;
  hex << std::hex << id;
  return {.id = "nccl:" + hex.str(),
          .label = name != nullptr && *name != 0 ? name : "nccl_" + hex.str().substr(0, 8),
          .rank = Recorder::get().rank(),
          .size = size};
}

}  // namespace

Comm::Comm(uint64_t id, const char* name, int size, int rank)
    : rank_(rank),
      fields_(fieldsOf(id, name, size)),
      packed_(record::packGroup(fields_)),
      sequences_(fields_, 0) {}

void Comm::adopt(const Group& group, std::optional<int64_t> peer) {
  if (fields_.members) {
    return;
  }
  const record::Group& theirs = group.fields();
  if (theirs.size == fields_.size && group.globalRank(rank_) == theirs.rank) {
    fields_.members = theirs.members;
  } else if (fields_.size == 2 && peer) {  // made for the sends and recvs of one pair
    fields_.members =
        rank_ == 0 ? std::vector{theirs.rank, *peer} : std::vector{*peer, theirs.rank};
  } else {
    return;
  }
  fields_.label = theirs.label;
  fields_.rank = theirs.rank;
  packed_ = record::packGroup(fields_);
}

void Comm::noteCall(uint64_t group, std::optional<int> broadcast_root, bool captured) {
  last_call_was_captured_ = captured;
  if (broadcast_root) {
    const auto last = std::exchange(last_broadcast_, std::pair(group, *broadcast_root));
    miscounts_ |= captured || (last && last->first == group && last->second != *broadcast_root);
  }
}

void Comm::noteTask(bool captured, bool watched) {
  miscounts_ |= !watched || (captured && !last_call_was_captured_);
}

/// The proxy sees a time some microseconds after the GPU has noted it, so the least difference seen
/// lately is the best offset, and is never too small.
void Comm::observe(uint64_t gpu_ns, int64_t queued_ns) {
  const int64_t now_ns = record::nowNs();
  const int64_t most_ns = now_ns - static_cast<int64_t>(gpu_ns);
  const int64_t drifted_ns =
      observed_ns_ ? offset_ns_ + ((now_ns - *observed_ns_) / kHostNsPerDriftNs) : most_ns;
  offset_ns_ = std::min(drifted_ns, most_ns);
  observed_ns_ = now_ns;
  out_of_step_ |= gpu_ns == 0 || hostNs(gpu_ns) + kClockStepNs < queued_ns;
}

}  // namespace commlens::nccl
