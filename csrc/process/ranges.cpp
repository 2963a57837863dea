#include "process/ranges.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "process/modules.h"
#include "process/recorder.h"
#include "process/threads.h"
#include "record/clock.h"

namespace commlens {
namespace {

// python/commlens/tables/ranges.py has the same names.
constexpr std::string_view kOptimizerPrefix = "Optimizer.step#";
constexpr std::string_view kLoaderPrefix = "enumerate(DataLoader)#";
constexpr std::string_view kDdpPrefix = "DistributedDataParallel.forward";
constexpr std::string_view kFsdpPrefix = "FSDP::root_pre_forward";
constexpr std::string_view kCompiledStep = "Optimizer.step#compiled";
constexpr std::string_view kCollection = "Python garbage collection";
constexpr std::string_view kGpuSync = "Waiting for the GPU";
constexpr std::string_view kIdle = "Waiting for work";

// FSDP2 opens a dozen ranges per module, most of them too short to explain any delay.
constexpr int64_t kLeastRangeNs = 1'000'000;

/// Keeps a loop of ranges from pushing the events out of the record. Any thread may call it; a
/// race only lets a range more or less through.
class RangeBudget {
 public:
  /// `earned` never falls: it is how many ranges the job has made room for since it began.
  bool take(uint64_t earned) {
    const uint64_t used = std::max(used_.load(), earned - std::min(earned, kMostSaved));
    if (used >= earned) {
      return false;
    }
    used_ = used + 1;
    return true;
  }

  static constexpr uint64_t kMostSaved = 1024;

 private:
  std::atomic<uint64_t> used_ = 0;
};

struct OptimizerThread {
  int open_steps = 0;
  uint32_t optimizer = 0;
  uint64_t autograd_nodes = 0;  // these two at its last step
  uint64_t events = 0;
};

thread_local OptimizerThread optimizer_thread;
std::atomic<uint64_t> rounds = 0;
std::atomic<uint64_t> op_rounds = 0;
std::atomic<uint32_t> forward_passes = 0;
std::atomic<bool> uses_ddp = false;
RangeBudget phase_budget;
RangeBudget pass_budget;
RangeBudget module_budget;
RangeBudget collection_budget;
RangeBudget gpu_sync_budget;
RangeBudget idle_budget;
RangeBudget other_budget;

/// One range per event, 32 per round of the optimizer, and 20 a second.
uint64_t rangesEarned(const record::Writer& writer, int64_t now_ns) {
  return RangeBudget::kMostSaved + writer.events() + (32 * rounds) + (now_ns / 50'000'000);
}

record::Writer* activeWriter() {
  const Recorder& recorder = Recorder::get();
  return recorder.enabled() ? recorder.writerIfMade() : nullptr;
}

void keep(std::string_view name, const record::RangeBody& body, RangeBudget& budget) {
  record::Writer* writer = activeWriter();
  if (writer != nullptr && budget.take(rangesEarned(*writer, body.end_ns))) {
    writer->addRange(name, body);
  }
}

void keepIfLong(std::string_view name, const record::RangeBody& body, RangeBudget& budget) {
  if (body.end_ns - body.start_ns >= kLeastRangeNs) {
    keep(name, body, budget);
  }
}

void keepIfLongOnThisThread(std::string_view name, int64_t start_ns, int64_t end_ns,
                            RangeBudget& budget) {
  keepIfLong(name, {.start_ns = start_ns, .end_ns = end_ns, .thread = thisThread().id}, budget);
}

void endOptimizerStep(std::string_view name, record::RangeBody body, uint64_t autograd_nodes) {
  OptimizerThread& last = optimizer_thread;
  const record::Writer* made = Recorder::get().writerIfMade();
  const uint64_t events = made == nullptr ? 0 : made->events();
  const bool after_forward = std::exchange(last.autograd_nodes, autograd_nodes) != autograd_nodes;
  const bool after_op = std::exchange(last.events, events) != events;
  body.round = after_forward ? ++rounds : rounds.load();
  body.op_round = after_op ? ++op_rounds : op_rounds.load();
  body.optimizer = std::max(std::exchange(optimizer_thread.optimizer, 0), 1U);
  if (record::Writer* writer = activeWriter()) {
    writer->addRange(name, body);
  }
}

OpenRange::Role roleOfRange(std::string_view name) {
  using Role = OpenRange::Role;
  if (name.starts_with(kOptimizerPrefix)) {
    return Role::kOptimizer;
  }
  if (name.starts_with(kDdpPrefix)) {
    return Role::kDdpForward;
  }
  if (name.starts_with(kFsdpPrefix)) {
    return Role::kFsdpForward;
  }
  return name.starts_with(kLoaderPrefix) ? Role::kLoader : Role::kOther;
}

}  // namespace

OpenRange::OpenRange(std::string_view name)
    : role_(roleOfRange(name)), thread_(thisThread().id), start_ns_(record::nowNs()) {
  if (role_ == Role::kOptimizer) {
    ++optimizer_thread.open_steps;
  } else if (role_ == Role::kDdpForward || role_ == Role::kFsdpForward) {
    ++forward_passes;
    uses_ddp = uses_ddp || role_ == Role::kDdpForward;
  } else if (const auto pass = noteRangeStart(name)) {
    keepIfLong(pass->name, {.start_ns = pass->start_ns, .end_ns = start_ns_, .thread = thread_},
               module_budget);
  }
}

void OpenRange::close(std::string_view name, uint64_t autograd_nodes) const {
  const record::RangeBody body{.start_ns = start_ns_, .end_ns = record::nowNs(), .thread = thread_};
  if (role_ == Role::kOptimizer) {
    // An optimizer that wraps another steps once.
    optimizer_thread.open_steps = std::max(optimizer_thread.open_steps - 1, 0);
    if (optimizer_thread.open_steps == 0) {
      endOptimizerStep(name, body, autograd_nodes);
    }
  } else if (role_ == Role::kOther) {
    noteRangeEnd(name, body.end_ns);
    keepIfLong(name, body, other_budget);
  } else {
    keep(name, body, pass_budget);
  }
}

void noteCollection(int64_t start_ns, int64_t end_ns) {
  keepIfLongOnThisThread(kCollection, start_ns, end_ns, collection_budget);
}

void noteGpuSync(int64_t start_ns, int64_t end_ns) {
  keepIfLongOnThisThread(kGpuSync, start_ns, end_ns, gpu_sync_budget);
}

void noteIdle(int64_t start_ns, int64_t end_ns) {
  keepIfLongOnThisThread(kIdle, start_ns, end_ns, idle_budget);
}

int openOptimizerSteps() {
  return optimizer_thread.open_steps;
}

[[gnu::hot]] uint32_t forwardPasses() {
  return forward_passes.load(std::memory_order_relaxed);
}

bool usesDdp() {
  return uses_ddp;
}

uint64_t optimizerRounds() {
  // Setting a model up can count as one forward pass.
  return rounds > 1 ? rounds.load() : op_rounds.load();
}

uint64_t stepInLaunch() {
  constexpr uint64_t kOpsAsAStep = 256;
  const Recorder& recorder = Recorder::get();
  for (const uint64_t steps : {recorder.steps(), optimizerRounds()}) {
    if (steps > 0) {
      return steps;
    }
  }
  const record::Writer* writer = recorder.writerIfMade();
  return writer != nullptr ? writer->events() / kOpsAsAStep : 0;
}

bool mayKeepPhase() {
  const record::Writer* writer = activeWriter();
  return writer != nullptr && phase_budget.take(rangesEarned(*writer, record::nowNs()));
}

void noteOptimizerStep(uint32_t optimizer, uint64_t autograd_nodes) {
  optimizer_thread.optimizer = optimizer;
  if (optimizer_thread.open_steps == 0) {
    const int64_t now_ns = record::nowNs();
    endOptimizerStep(kCompiledStep,
                     {.start_ns = now_ns, .end_ns = now_ns, .thread = thisThread().id},
                     autograd_nodes);
  }
}

}  // namespace commlens
