// What the profiler plugin knows of each NCCL communicator.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "process/group.h"
#include "record/definitions.h"

namespace commlens::nccl {

/// One of NCCL's communicators. Not thread-safe.
class Comm {
 public:
  Comm(uint64_t id, const char* name, int size, int rank);

  [[nodiscard]] int size() const { return static_cast<int>(fields_.size); }
  [[nodiscard]] int rank() const { return rank_; }

  /// Learns its members from a c10d op that runs on it: NCCL knows no global ranks.
  void adopt(const Group& group, std::optional<int64_t> peer);
  [[nodiscard]] std::optional<int64_t> globalRank(int rank) const {
    return fields_.globalRank(rank);
  }

  /// The group of the ops that the dispatcher doesn't see. It is apart from c10d's, whose numbering
  /// would otherwise depend on how threads interleave.
  [[nodiscard]] const record::Shared& packed() const { return packed_; }
  [[nodiscard]] std::optional<uint64_t> takeSeq(const SequenceKey& sequence_key) {
    return sequences_.takeSeq(sequence_key);
  }

  // NCCL's proxy takes a kernel for started or stopped when a counter that the GPU writes has come
  // up to one on the host. If the two fall out of step they stay so, and every later op is given
  // another kernel's times. These three tell what is known to do that.

  /// A broadcast does if it is captured, or shares its `group` with one from another root.
  void noteCall(uint64_t group, std::optional<int> broadcast_root, bool captured);
  /// So does a message to oneself, and a graph's replay after an eager op has followed the capture.
  void noteTask(bool captured, bool watched);
  [[nodiscard]] bool mayBeOutOfStep() const { return out_of_step_ || miscounts_; }
  /// A time was from before its op had been queued.
  [[nodiscard]] bool isOutOfStep() const { return out_of_step_; }

  /// NCCL's proxy has just seen a time on the GPU's clock, of an op that was queued at `queued_ns`.
  void observe(uint64_t gpu_ns, int64_t queued_ns);
  [[nodiscard]] int64_t hostNs(uint64_t gpu_ns) const {
    return static_cast<int64_t>(gpu_ns) + offset_ns_;
  }

 private:
  int rank_;
  record::Group fields_;
  record::Shared packed_;
  Group sequences_;
  int64_t offset_ns_ = 0;
  std::optional<int64_t> observed_ns_;
  std::optional<std::pair<uint64_t, int>> last_broadcast_;  // its group and its root
  bool last_call_was_captured_ = false;
  bool miscounts_ = false;
  bool out_of_step_ = false;
};

}  // namespace commlens::nccl
