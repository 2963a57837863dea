#pragma once

#include <cstdint>

#include "device/gpu.h"
#include "device/mark.h"

namespace commlens::device {

/// Puts marks on the host's clock. It places one of its own on an idle stream, which the GPU must
/// reach between the call that places it and the first query that finds it reached. For one thread.
class Anchor {
 public:
  static constexpr int64_t kMaxErrorNs = 1'000'000;

  explicit Anchor(const Gpu& gpu) : gpu_(gpu), marks_(gpu) {}

  /// Looks for a tighter anchor when the two clocks may have drifted. Takes about 2 ms at most.
  void refresh();

  /// Whether hostNs() can be used: it is then off by errorNs() at most.
  [[nodiscard]] bool usable() const { return errorNs() <= kMaxErrorNs; }
  [[nodiscard]] int64_t errorNs() const;
  [[nodiscard]] int64_t hostNs(const MarkState& mark) const;
  /// The same, but exact in its distance from an `earlier` mark nearby, which was at `earlier_ns`.
  [[nodiscard]] int64_t hostNs(const MarkState& mark, const MarkState& earlier,
                               int64_t earlier_ns) const;

 private:
  bool tryOnce();

  const Gpu& gpu_;
  MarkPool marks_;  // apart from the ops', which can run out
  Stream stream_ = nullptr;
  Mark candidate_;
  Mark anchor_;
  int64_t anchor_ns_ = 0;
  int64_t anchor_error_ns_ = 0;
  int64_t tried_ns_ = 0;
};

}  // namespace commlens::device
