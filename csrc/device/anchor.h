#pragma once

#include <cstdint>

#include "device/gpu.h"
#include "device/mark.h"

namespace commlens::device {

/// Puts timed marks on the host's clock. Each was reached after it was placed or last found
/// unreached, and before it was found reached, and all those bounds hold for one offset between
/// the clocks. So it needs no stream of its own, which could share a hardware queue with the job's.
/// For one thread.
class Anchor {
 public:
  explicit Anchor(const Gpu& gpu) : gpu_(gpu) {}

  /// Takes a mark that was reached between these two times, and fills in its `gpu_ns`.
  void learn(const Mark& mark, int64_t from_ns, int64_t by_ns);
  /// Fills in the rest, for a mark that it has learnt from.
  void convert(MarkState& mark) const;
  /// Whether it is worth asking about marks more often, to narrow the bounds.
  [[nodiscard]] bool isLoose(int64_t now_ns) const;

 private:
  const Gpu& gpu_;
  Mark reference_;  // from which the driver measures the others
  int64_t learnt_ns_ = 0;
  int64_t least_ns_ = 0;  // these three are offsets from `gpu_ns` to the host's clock
  int64_t most_ns_ = 0;
  int64_t offset_ns_ = 0;
};

}  // namespace commlens::device
