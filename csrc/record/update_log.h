// Keeps what each optimizer updates beside what was reduced for it, which is how a reader finds
// gradients that nothing reduces.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "record/definitions.h"
#include "record/layout.h"
#include "record/ring.h"

namespace commlens::record {

/// The parameters that had a gradient in one step of an optimizer, in elements.
struct Parameters {
  int64_t hooked = 0;         // a reducer such as DDP's has a hook on them
  int64_t plain = 0;          // autograd writes their gradients, and tells no reducer
  int64_t assigned = 0;       // shards and master copies, whose gradients come from elsewhere
  std::vector<Shape> shapes;  // of the plain ones or, without any, of the hooked ones
};

/// One step of an optimizer.
struct OptimizerStep {
  uint32_t optimizer = 0;  // only tells it from others
  uint64_t step = 0;       // of the job, as far as one rank can count
  Parameters parameters;
};

/// Writes one cell for each run of steps that are alike, so a healthy job has one for each
/// optimizer. An optimizer's newest run outlives the wrap. Not thread-safe.
class UpdateLog {
 public:
  explicit UpdateLog(Ring& ring) : ring_(ring) {}

  void beginBackward();
  void endBackward();
  void addReduction(int64_t elements);
  /// `use_caller` gives the definition of the step's site, and is called only for a new run.
  void addStep(const OptimizerStep& step, const std::function<uint32_t()>& use_caller);

 private:
  // A job with more has one for each parameter, and steps them inside its backward pass.
  static constexpr size_t kOptimizers = 16;

  /// From the first backward pass after a step of any optimizer, up to the next such pass.
  struct Window {
    uint64_t number = 0;  // 0 before the first
    int64_t in_backward = 0;
    int64_t outside = 0;
    int64_t claimed = 0;  // by the optimizers that have stepped in it
    bool has_step = true;
  };

  struct Optimizer {
    uint32_t id = 0;
    uint64_t window = 0;  // of its last step
    uint32_t passes = 0;  // by then
    std::array<int64_t, 3> elements{};
    uint32_t cell = kNoCell;  // of its newest run
    uint64_t stamp = 0;
  };

  UpdatesBody judge(const Parameters& parameters, const Optimizer& optimizer);
  Optimizer& find(uint32_t id);
  /// Null if the ring was too crowded to keep it.
  UpdatesBody* newestRun(const Optimizer& optimizer);
  void endRun(const Optimizer& optimizer);

  Ring& ring_;
  Window window_;
  std::array<Optimizer, kOptimizers> optimizers_;
  int open_backwards_ = 0;
  bool pass_has_reduced_ = false;
  uint32_t passes_ = 0;  // backward passes that have reduced something
  bool has_reducer_ = false;
  uint32_t steps_by_hand_ = 0;
  uint64_t runs_ = 0;
};

}  // namespace commlens::record
