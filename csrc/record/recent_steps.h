// Where this rank's last steps went, for commlens.metrics(). None of it is stored in the record.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "record/layout.h"

namespace commlens::record {

/// The parts of a step that one rank can tell apart. Time in several counts for the first of them.
/// python/commlens/capture/step_metrics.py has the same order.
enum class Part : uint8_t { kIdle, kBlocked, kData, kBackward, kForward, kOptimizer, kOther };
inline constexpr size_t kParts = static_cast<size_t>(Part::kOther) + 1;

/// Where one step ends and the next begins.
struct StepEdge {
  uint64_t number = 0;  // a step is only measured between two that follow each other
  int64_t host_ns = 0;
  std::optional<int64_t> device_ns;  // on a GPU, when the compute stream came to that point
  int32_t thread = 0;                // the kernel's id of the one that runs the steps
  bool is_marked = false;            // by the job itself, and not by its optimizer
};

/// Some steps, and the time that they spent in each part.
struct StepSums {
  uint64_t steps = 0;
  std::array<int64_t, kParts> parts_ns{};
};

/// Splits each step into its parts as it ends, on the clock of the compute stream if there is one.
/// Any thread may call sumOfLast(). The other calls must not overlap.
class RecentSteps {
 public:
  /// Twice the 500 steps at which Transformers' Trainer logs by default.
  static constexpr size_t kMostSteps = 1000;

  /// Otherwise spans and phases are not kept.
  [[nodiscard]] bool isInStep() const { return start_.has_value(); }
  /// For a wait or idle time, of the compute stream or else of the host.
  void addSpan(Part part, int64_t from_ns, int64_t to_ns, bool on_stream);
  void addPhase(const PhaseBody& phase);
  void endStep(const StepEdge& edge);

  /// Of the measured steps among the `count` that end with the newest measured one.
  [[nodiscard]] StepSums sumOfLast(uint64_t count) const;

 private:
  struct Span {
    int64_t from_ns;
    int64_t to_ns;
    Part part;
    bool on_stream;
  };
  struct Step {
    uint64_t number;
    StepSums before;  // of all earlier ones
  };

  bool hasRoom();
  void collectSpans(const StepEdge& end);
  void addStep(const StepEdge& start, const StepEdge& end);

  std::optional<StepEdge> start_;  // of the step that is under way
  std::vector<Span> spans_;
  std::vector<PhaseBody> phases_;
  std::vector<Span> of_step_;  // a member only so that its memory is reused

  mutable std::mutex mutex_;  // guards the next two
  std::deque<Step> steps_;
  StepSums total_;
};

}  // namespace commlens::record
