// The interface through which everything is written to a record.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "record/clock.h"
#include "record/definition_index.h"
#include "record/definitions.h"
#include "record/fingerprint.h"
#include "record/history.h"
#include "record/layout.h"
#include "record/recent_steps.h"
#include "record/ring.h"
#include "record/sample_log.h"
#include "record/stack.h"
#include "record/storage.h"
#include "record/totals.h"
#include "record/turn_lock.h"
#include "record/update_log.h"

namespace commlens::record {

/// What is known of an op before the backend is called.
struct Launch {
  const Call* call = nullptr;
  const Shared* group = nullptr;
  const Shared* site = nullptr;  // this and the next four may be null
  const Stack* stack = nullptr;
  const Shared* thread = nullptr;
  const Shared* module = nullptr;
  const Shared* region = nullptr;
  int64_t launch_ns = 0;
  std::optional<uint64_t> seq;
  uint64_t step = 0;
  uint32_t forward_passes = kNoCell;
  Timing timing = Timing::kLaunch;
  Stage stage = Stage::kUnknown;
  uint64_t fingerprint = 0;    // of the call and the context; 0 for none
  bool in_background = false;  // on a thread that the steps don't wait for

  /// Stands for all that is packed beside the call.
  [[nodiscard]] uint64_t context() const {
    return Fingerprint::of({hashOf(group), hashOf(region), caller()});
  }
  [[nodiscard]] uint64_t caller() const {
    return Fingerprint::of(
        {hashOf(site), stack != nullptr ? stack->hash() : 0, hashOf(thread), hashOf(module)});
  }

  /// The host runs such an op itself: it starts at the call, which blocks unless it is async.
  [[nodiscard]] bool onHost() const {
    return timing == Timing::kFuture || timing == Timing::kObserved;
  }
};

/// What was learnt about an op since. Fields left empty stay as they are.
struct Update {
  std::optional<Status> status;
  std::string_view error;  // goes with Status::kFailed
  std::optional<Timing> timing;
  std::optional<Stage> stage;       // kWaited stands
  std::optional<int64_t> ready_ns;  // given once, if the op then had to queue; for noteReady()
  std::optional<int64_t> start_ns;
  std::optional<int64_t> end_ns;
  std::optional<int64_t> blocked_start_ns;
  std::optional<int64_t> blocked_end_ns;
  std::optional<int64_t> source;  // of an any-source recv
  std::optional<uint64_t> seq;    // likewise
  bool withdraw_seq = false;      // the op never reached the backend
  bool future_taken = false;      // so the caller may wait for it unseen
  bool abandoned = false;         // its Work was freed, and nobody had waited for it
  bool let_go = false;            // nobody will see it end, so it need not outlive the wrap
};

/// Names an event. It stays safe to use after the event was dropped.
struct Ticket {
  uint32_t cell = 0;
  uint32_t total = kNoCell;
  uint64_t number = 0;
  bool on_host = false;  // these two are as in its Launch
  bool in_background = false;
};

/// Writes one record. Any thread may call it. Other processes read it without a lock, and a kill
/// at any instruction leaves it readable.
class Writer {
 public:
  /// Throws std::system_error. `on_full` is as for Ring, and runs under the writer's lock.
  Writer(std::unique_ptr<Storage> storage, std::string_view identity,
         std::function<void(std::error_code)> on_full);

  Ticket begin(const Launch& launch);
  /// Begins an event whose fingerprint begin() has lately seen, and needs no `call` for it.
  /// Otherwise it does nothing, and returns false.
  [[nodiscard]] bool repeat(const Launch& launch, Ticket& ticket);

  /// The first value given for a moment stands, and so does an ok. A failure gives way to a later
  /// ok, since an op can still succeed after a wait() on it has timed out.
  void update(Ticket ticket, const Update& update);

  /// The commonest update, compiled by itself: an op has ended well, and so has the wait for it if
  /// it `was_blocking`.
  void succeed(Ticket ticket, int64_t end_ns, bool was_blocking);

  /// Adds NCCL's account to the event numbered `number`. It replaces the note that `note` names,
  /// if the record still has that, and leaves `note` naming the new one.
  void annotate(Ticket& note, uint64_t number, Status status, const KernelBody& body,
                bool doubtful = false);
  void annotate(Ticket& note, uint64_t number, Status status, const LinkBody& body);

  /// Notes when the caller's stream came to an op that had to queue. The event has no room for it.
  void noteReady(uint64_t number, int64_t ready_ns);

  /// Notes that `steps` steps have ended, the last at `end_ns` if that is given.
  void markSteps(uint64_t steps, std::optional<int64_t> end_ns);

  /// Of `launch` it takes the time and the caller.
  Ticket beginSetUp(const SetUp& set_up, const Launch& launch);
  void endSetUp(Ticket ticket, int64_t end_ns, std::optional<std::string_view> error);

  /// Fills in the `name`.
  void addRange(std::string_view name, RangeBody body);

  void addPhase(const PhaseBody& body);
  /// Fills in the sums of the ops that have been launched.
  void sumLaunches(SummaryBody& body);
  /// Fills in the time blocked so far, unless that is -1. The history counts a `round`, in which
  /// several optimizers may step, for a step of the job, which `thread` runs.
  void addSummary(uint64_t step, SummaryBody body, uint64_t round, int32_t thread);

  /// Ends a step for recentSteps(), once its phases and waits are on record.
  void addStepEdge(const StepEdge& edge);
  [[nodiscard]] const RecentSteps& recentSteps() const { return recent_steps_; }

  /// Says that an outermost backward pass has begun, or has ended.
  void markBackward(bool is_open);
  /// Of `launch` it takes the caller.
  void addUpdate(const OptimizerStep& step, const Launch& launch);

  /// Replaces the exception that the main thread is handling, or the one that `is_fatal`.
  void markException(const std::optional<Exception>& exception, bool is_fatal);

  /// Sets the newest time in which the job has said that it is idle. It ends at 0 while it lasts.
  void markIdle(int64_t since_ns, int64_t until_ns);
  /// It replaces an earlier one of the same name. False if the header has no room for another.
  bool markJoined(const JoinedWorld& world);

  /// As SampleLog::add(). `period_ns` is the mean time between two looks. Only one thread may call
  /// this and setWaits().
  void addSamples(std::span<const Sample> samples, int64_t last_ns, int64_t now_ns,
                  int64_t period_ns);

  /// As SampleLog::setWaits().
  void setWaits(std::span<const WaitNote> notes, int64_t now_ns);

  // These take no lock, so they are safe while the process exits.
  void beat(int64_t now_ns = nowNs());
  void markBeatPeriod(int64_t period_ns);
  /// For one thread, before its next beat.
  void markSuspension(int64_t from_ns, int64_t to_ns);
  [[nodiscard]] uint64_t events() const { return std::atomic_ref(ring_.header().events); }
  /// As Ring::prepare().
  void prepare() { ring_.prepare(); }
  void markPause(Pause pause);
  void markSampling(Sampling sampling);
  void markUnseen(uint32_t unseen);
  void markExit(int32_t exit_code);
  [[nodiscard]] bool hasExited() const {
    return std::atomic_ref(ring_.header().state) == ProcessState::kExited;
  }

  /// In a forked child, makes every later call do nothing.
  void abandon();

  [[nodiscard]] const Storage& storage() const { return *storage_; }

 private:
  /// What an event needs of its call.
  struct KnownCall {
    uint64_t fingerprint = 0;
    uint64_t stamp = UINT64_MAX;  // of the definition
    int64_t bytes = 0;
    int64_t reduced_elements = 0;
    uint32_t definition = 0;
    uint32_t total = 0;
    bool async_op = false;
  };

  /// The event takes over a use of the call's definition.
  Ticket write(uint32_t index, const Launch& launch, const KnownCall& call);
  uint32_t useCall(const Launch& launch);
  uint32_t useCaller(const Launch& launch);
  uint32_t useShared(const Shared* shared);
  /// For a cell that is about to change.
  Cell* find(Ticket ticket, Kind kind);
  void reopen(Cell& cell);
  void countBlocked(const Ticket& ticket, const EventBody& event, uint64_t before, uint64_t after);
  template <typename Fill>
  void writeNote(Ticket& note, uint64_t stamp, Status status, const Fill& fill);

  std::unique_ptr<Storage> storage_;
  std::atomic<bool> abandoned_ = false;
  TurnLock mutex_;
  Ring ring_;
  DefinitionIndex calls_;
  DefinitionIndex shared_;  // apart, so that a flood of new shapes doesn't evict the groups
  DefinitionIndex range_names_;
  DefinitionIndex stacks_;
  SampleLog samples_;
  History history_;
  RecentSteps recent_steps_;

  UpdateLog updates_;
  std::string key_;
  Ticket steps_;
  std::array<Ticket, 2> exceptions_;  // the handled one, and the fatal one
  uint64_t exceptions_marked_ = 0;
  uint64_t ranges_ = 0;
  uint64_t set_ups_ = 0;
  uint64_t phases_ = 0;
  int64_t bytes_ = 0;
  int64_t reduced_bytes_ = 0;
  int64_t blocked_ns_ = 0;
  int64_t blocked_until_ns_ = 0;
  int64_t blocked_before_idle_ns_ = 0;
  int64_t idle_ns_ = 0;
  int64_t idle_until_ns_ = 0;  // up to which that has been counted
  Totals totals_;
  std::array<KnownCall, 1024> recent_;  // by fingerprint
};

}  // namespace commlens::record
