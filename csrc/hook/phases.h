// Where loading a batch, the forward and backward passes and the optimizer's step begin and end,
// on the host and on the compute stream.
#pragma once

#include <cstdint>
#include <optional>

#include "device/cuda_event.h"
#include "record/layout.h"

namespace commlens {

namespace device {
class Timer;
}

/// An instant on the host, and the same point in the calling thread's stream.
struct PhaseBoundary {
  int64_t ns = 0;
  device::CudaEventPtr event;  // null without a GPU, and outside the sample of steps
  device::Timer* timer = nullptr;
  bool on_gpu = false;
  uint64_t autograd_nodes = 0;
};

/// A phase from its start to its end. Phases may nest, as in an optimizer's closure. That of an
/// optimizer must open and close within the OpenRange of its step.
class OpenPhase {
 public:
  explicit OpenPhase(record::Phase phase);
  void close() const;

 private:
  record::Phase phase_;
  std::optional<PhaseBoundary> start_;  // null if it isn't recorded
};

/// FSDP2 names where its forward pass begins, and where it ends only if the root has parameters.
void beginFsdpForward();
void endFsdpForward();

/// Must enclose a call to autograd's engine.
class BackwardScope {
 public:
  /// autograd.grad() returns its gradients, and `accumulates` none into parameters.
  explicit BackwardScope(bool accumulates);
  BackwardScope(const BackwardScope&) = delete;
  BackwardScope& operator=(const BackwardScope&) = delete;
  ~BackwardScope();

 private:
  bool nested_;
  bool accumulates_;
  std::optional<OpenPhase> phase_;
};

/// Whether this thread is in a backward pass that another has started.
[[nodiscard]] bool isInNestedBackward();

/// Gives the step that is ending on this thread its summary. In compiled code, which opens no range
/// for the step, this is all that is heard of it.
void summariseStep(uint32_t optimizer, int64_t updated_bytes);

/// For commlens.step().
void markStep();

}  // namespace commlens
