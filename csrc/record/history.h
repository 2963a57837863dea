// What a record keeps of the steps whose events are gone: their pace, and the incidents among them.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "record/ring.h"
#include "record/stack.h"

namespace commlens::record {

/// The end of a step, with sums from the start of the run until then.
struct StepEnd {
  uint64_t step = 0;
  int64_t end_ns = 0;
  std::optional<int64_t> blocked_ns;  // empty if this step's waits were not timed
  int64_t idle_ns = 0;
  int32_t thread = 0;      // the kernel's id of the one that runs the steps
  bool is_marked = false;  // by the job itself, and not by its optimizer
};

/// Summarises a whole run in at most a sixteenth of the ring, in cells that the cursor steps over.
/// Not thread-safe.
///
/// It keeps the end of every n-th step, and doubles n when those fill their room. Apart from those
/// it keeps the costliest incidents, which are runs of steps that took far longer than usual.
class History {
 public:
  explicit History(Ring& ring) : ring_(ring) {}

  void addStep(const StepEnd& end);
  /// A thread has had this stack for so long since it was last sampled.
  void addSample(int32_t thread, const Stack& stack, int64_t length_ns);

 private:
  /// The steps by which a usual one is judged: enough for a median, and few enough to follow drift.
  static constexpr size_t kWindow = 32;

  /// A line at which the steps' thread has been sampled, and for how long in each kind of step.
  struct Place {
    std::shared_ptr<const Function> function;
    int line = 0;
    int64_t pending_ns = 0;  // in the step that has yet to end
    int64_t usual_ns = 0;
    int64_t incident_ns = 0;
  };

  struct Incident {
    IncidentBody body{};
    uint64_t first_step = 0;
    uint32_t cell = kNoCell;
    uint64_t cause = 0;  // a hash of the place that the cell names
  };

  void clear();
  void addMilestone(const StepEnd& end);
  void judge(uint64_t step, int64_t length_ns, std::optional<int64_t> work_ns);
  void addUsual(int64_t length_ns, std::optional<int64_t> work_ns);
  void settleSamples(int64_t Place::* sum);
  void storeIncident(Incident& incident);
  void nameCause(Incident& incident);
  void closeIncident();
  void freeCell(uint32_t index);

  Ring& ring_;
  std::optional<StepEnd> last_;

  std::vector<uint32_t> milestones_;  // the oldest first; the last is of the newest step
  uint64_t stride_ = 1;

  std::array<int64_t, kWindow> lengths_ns_{};
  std::array<int64_t, kWindow> works_ns_{};
  uint64_t lengths_ = 0;  // ever put into each of the two
  uint64_t works_ = 0;
  int64_t usual_length_ns_ = 0;
  int64_t usual_work_ns_ = 0;
  int64_t limit_ns_ = 0;  // of a usual step's length

  std::vector<Place> places_;
  bool has_pending_samples_ = false;
  std::optional<Incident> open_;
  std::vector<uint32_t> incidents_;  // the cells of those that are over
};

}  // namespace commlens::record
