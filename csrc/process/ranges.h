// The named ranges that torch and the job open with record_function, and the optimizer's steps.
#pragma once

#include <cstdint>
#include <string_view>

namespace commlens {

/// A range from its start to its end, which may come on another thread.
class OpenRange {
 public:
  explicit OpenRange(std::string_view name);
  /// `autograd_nodes` is how many the calling thread has made, which only a forward pass raises.
  void close(std::string_view name, uint64_t autograd_nodes) const;

  enum class Role : uint8_t { kOptimizer, kLoader, kDdpForward, kFsdpForward, kOther };
  [[nodiscard]] Role role() const { return role_; }

 private:
  Role role_;
  int32_t thread_;
  int64_t start_ns_;
};

/// A garbage collection on this thread, which is kept as a range.
void noteCollection(int64_t start_ns, int64_t end_ns);

/// This thread has waited for its GPU, which is kept as a range too.
void noteGpuSync(int64_t start_ns, int64_t end_ns);

/// The job has been in commlens.idle(), which is kept as a range too.
void noteIdle(int64_t start_ns, int64_t end_ns);

/// How many ranges of optimizer steps this thread is in: several if one optimizer wraps another.
[[nodiscard]] int openOptimizerSteps();

/// How many forward passes DDP or FSDP has begun. That tells one microbatch's buckets from the
/// next one's.
[[nodiscard]] uint32_t forwardPasses();

/// Whether DDP has run a forward pass in this process.
[[nodiscard]] bool usesDdp();

/// How many rounds of optimizer steps have ended, as readers count them.
[[nodiscard]] uint64_t optimizerRounds();

/// The number of the step whose ops are being launched, which is the same on all ranks that run the
/// same program. A job without steps gets one for every 256 ops.
[[nodiscard]] uint64_t stepInLaunch();

/// Whether the record has room for another phase, without a loop of them pushing its events out.
[[nodiscard]] bool mayKeepPhase();

/// Says which optimizer has just stepped on this thread. In compiled code, which opens no range,
/// this is all that is heard of the step.
void noteOptimizerStep(uint32_t optimizer, uint64_t autograd_nodes);

}  // namespace commlens
