// The bytes of a record file. docs/internals/record-format.md describes the same layout for
// readers, and python/commlens/record/layout.py mirrors it.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace commlens::record {

static_assert(std::endian::native == std::endian::little);

inline constexpr uint32_t kFormatVersion = 3;
inline constexpr std::array<char, 16> kMagic = {'\x89', 'C', 'O',  'M',  'M',    'L', 'E',
                                                'N',    'S', '\r', '\n', '\x1a', '\n'};
inline constexpr size_t kHeaderBytes = 4096;
inline constexpr size_t kCellBytes = 56;
inline constexpr uint32_t kNoCell = UINT32_MAX;

/// How the process stands. One that was killed still reads as running.
enum class ProcessState : uint32_t { kRunning, kExited, kSaved };
inline constexpr int32_t kUnknownExitCode = -1;
/// Whether the process has run, or may be running, ops that the record lacks.
enum class Pause : uint32_t { kNever, kEarlier, kNow };

/// Whether the process's Python stacks are sampled, or why not.
enum class Sampling : uint32_t { kNoSampler, kOn, kWithoutWaits, kForbidden, kUnknownPython, kOff };

/// Whether a keeper copies the record into this file, and how that stands.
enum class Keeping : uint32_t { kNone, kLive, kBehind, kFinal };

/// A further world that the process has joined, by making a group without init_process_group.
struct JoinedWorld {
  uint32_t rank;
  uint32_t size;              // 0 if there is none
  std::array<char, 48> name;  // these two are padded with zeros
  std::array<char, 24> rendezvous;
};

/// The start of a record. The cells follow it.
struct Header {
  std::array<char, 16> magic;
  uint32_t version;
  uint32_t identity_bytes;
  uint64_t cells;   // that the file holds now; grows up to the size limit
  uint64_t events;  // ever begun, including those that were since dropped
  uint64_t steps;
  int64_t heartbeat_ns;
  int64_t heartbeat_unix_ns;
  ProcessState state;
  int32_t exit_code;
  uint64_t copy_round;  // odd while a keeper is rewriting cells
  Pause pause;
  Sampling sampling;
  int64_t sampled_ns;  // when the threads were last looked at
  int64_t sample_period_ns;
  uint64_t cursor;  // the next cell to be claimed
  uint64_t claims;  // how many cells the cursor has passed, in all laps
  // The next five are the keeper's, and only in the file.
  int64_t kept_ns;
  uint64_t inode;  // tells the file from a copy of it
  Keeping keeping;
  int32_t keeper_pid;
  int64_t keep_period_ns;
  // From here on, 0 means that it isn't known.
  int64_t beat_period_ns;
  int64_t suspended_ns;  // how long, in all, the process has been stopped or frozen
  int64_t resumed_ns;    // when it last went on after that
  // The keeper fills these in for a process that ends without marking its exit.
  int64_t ended_after_ns;
  int64_t ended_before_ns;
  int32_t signal;         // that killed it
  uint32_t unseen;        // a bit for each way of communicating that is in use and isn't recorded
  int64_t idle_since_ns;  // the newest time in commlens.idle()
  int64_t idle_until_ns;  // 0 while that lasts
  uint64_t optimizer_steps;
  uint64_t joins;  // how often `joined` has changed
  // Counts what may be a silent fault, so that a monitor knows when to look: a Work that was freed
  // without a wait, and an optimizer's step that lacks reductions or comes out of its rhythm.
  uint64_t irregularities;
  std::array<char, 16> reserved;
  std::array<char, 2880> identity;
  std::array<JoinedWorld, 12> joined;
};
static_assert(sizeof(Header) == kHeaderBytes);

/// What a cell holds.
enum class Kind : uint8_t {
  kEmpty,
  kEvent,
  kDefinition,
  kContinuation,
  kMarker,
  kClaimed,
  kKernel,
  kLink,
};
/// What a cell of kind kMarker holds. A reader passes over those that it doesn't know.
enum class MarkerKind : uint8_t {
  kSteps,
  kRange,
  kSamples,
  kSetUp,
  kPhase,
  kSummary,
  kMilestone,
  kIncident,
  kUpdates,
  kException,
  kWait,
};
enum class Status : uint8_t { kPending, kOk, kFailed };
enum class Timing : uint8_t { kFuture, kObserved, kDevice, kKernel, kLaunch };
/// How far the caller has got with an op. kUnknown is for one whose waits can't be seen.
enum class Stage : uint8_t { kUnknown, kDispatching, kUnwaited, kWaited };
enum class Phase : uint8_t { kData, kForward, kBackward, kOptimizer };
enum class Moment : uint8_t { kStart, kEnd, kBlockedStart, kBlockedEnd };

/// A run of bits in a cell's stamp.
struct Bits {
  int shift;
  int width;

  [[nodiscard]] constexpr uint64_t mask() const { return ((uint64_t{1} << width) - 1) << shift; }
  template <typename T = uint64_t>
  [[nodiscard]] constexpr T get(uint64_t stamp) const {
    return static_cast<T>((stamp & mask()) >> shift);
  }
  template <typename T>
  [[nodiscard]] constexpr uint64_t with(uint64_t stamp, T value) const {
    return (stamp & ~mask()) | ((static_cast<uint64_t>(value) << shift) & mask());
  }
};

// The stamp is a cell's first word. It is stored last, and says which other bytes mean anything.
inline constexpr Bits kKindBits{0, 3};
inline constexpr Bits kStatusBits{3, 2};
inline constexpr Bits kTimingBits{5, 3};
inline constexpr Bits kHasSeqBit{12, 1};
inline constexpr Bits kHasSourceBit{13, 1};
inline constexpr Bits kFollowedBit{14, 1};  // the process may still learn how the event ends
inline constexpr Bits kFutureTakenBit{15, 1};
inline constexpr Bits kDoubtfulBit{12, 1};  // of a kernel note: the times may be another kernel's
inline constexpr Bits kReadyBit{13, 1};     // a kernel note that only has the event's `ready_ns`
inline constexpr Bits kTotalBit{3, 1};   // of a claimed cell, which then holds a TotalBody for good
inline constexpr Bits kCountBits{3, 3};  // of the steps or runs in a marker
inline constexpr Bits kMarkerKindBits{8, 4};
inline constexpr Bits kLapBits{3, 13};  // of a definition, so that no two in a cell look alike
inline constexpr Bits kNumberBits{16, 48};
// These three share an event's `call`. The largest record has fewer than 2^29 cells.
inline constexpr Bits kCallBits{0, 29};
inline constexpr Bits kAbandonedBit{29, 1};  // its Work was freed, and nobody had waited for it
inline constexpr Bits kStageBits{30, 2};

constexpr Bits hasMomentBit(Moment moment) {
  return {8 + static_cast<int>(moment), 1};
}

constexpr uint64_t makeStamp(Kind kind, uint64_t number) {
  return kNumberBits.with(kKindBits.with(0, kind), number);
}

constexpr uint64_t markerStamp(MarkerKind kind, uint64_t number) {
  return kMarkerKindBits.with(makeStamp(Kind::kMarker, number), kind);
}

/// A moment is a 48-bit offset from the launch: nanoseconds, or microseconds with this bit set.
inline constexpr uint64_t kMicrosecondsFlag = uint64_t{1} << 47;

/// One op of this rank.
struct EventBody {
  int64_t launch_ns;
  uint32_t call;
  // The error's definition if failed, the source of an any-source recv, and otherwise how many
  // forward passes DDP or FSDP had begun.
  uint32_t outcome;
  uint32_t seq;
  uint32_t step;
  std::array<uint32_t, 4> moment_low;
  std::array<uint16_t, 4> moment_high;

  [[nodiscard]] int64_t ns(Moment moment) const {
    const auto index = static_cast<size_t>(moment);
    const uint64_t offset = uint64_t{moment_high[index]} << 32 | moment_low[index];
    return launch_ns + static_cast<int64_t>(offset >= kMicrosecondsFlag
                                                ? (offset - kMicrosecondsFlag) * 1000
                                                : offset);
  }
};

/// The first cell of something that repeats, such as a call or a group, and is stored only once.
struct DefinitionBody {
  uint32_t next;
  uint32_t length;
  uint32_t users;                // only the writer reads this
  std::array<uint32_t, 3> uses;  // other definitions, such as a call's group, site and region
  std::array<char, 24> payload;
};

/// A further cell of a definition that doesn't fit in one.
struct ContinuationBody {
  uint32_t next;
  std::array<char, 44> payload;
};

/// When consecutive steps ended. The cell's number is the first one's.
struct StepsBody {
  std::array<int64_t, 6> end_ns;
};

/// One of torch's named ranges, written when it has ended.
struct RangeBody {
  int64_t start_ns;
  int64_t end_ns;
  uint32_t name;   // a definition
  int32_t thread;  // the kernel's id
  // The rest is 0 but for an optimizer's step.
  uint64_t round;      // how many such steps so far have followed a forward pass
  uint64_t op_round;   // and how many an op, for a job that does without autograd
  uint32_t optimizer;  // tells optimizers apart
  uint32_t reserved;
};

/// A part of a step, written when it has ended. The number counts them.
struct PhaseBody {
  int64_t start_ns;
  int64_t end_ns;
  int64_t device_start_ns;  // these two are on the compute stream, or 0
  int64_t device_end_ns;
  int32_t thread;  // the kernel's id
  uint32_t step;   // how many times an optimizer had stepped before
  Phase phase;
  bool implied;  // torch doesn't name it, so it is all that lies between its neighbours
  std::array<char, 6> reserved;
};

/// An optimizer's step, and sums from the start of the run until then. The number counts them.
struct SummaryBody {
  int64_t end_ns;         // on the compute stream, if that is known
  int64_t updated_bytes;  // of the parameters that had a gradient, or -1
  uint32_t optimizer;
  uint32_t events;  // its low half
  int64_t bytes;
  int64_t reduced_bytes;  // of all-reduces, reduce-scatters and reduces
  int64_t blocked_ns;     // or -1 if this step's waits were not timed
};

/// The end of a step that stays on record for the whole run. The number is the step's.
struct MilestoneBody {
  int64_t end_ns;
  int64_t idle_ns;  // in commlens.idle(), from the start of the run
  std::array<char, 32> reserved;
};

/// Steps in a row, or nearly, that took far longer than usual. The number is the first one's.
struct IncidentBody {
  uint32_t span;  // from the first to the last
  uint32_t steps;
  int64_t lost_ns;   // how much longer they took
  int64_t work_ns;   // how much longer the rank was not blocked, in the `timed_steps`
  int64_t cause_ns;  // how much longer its thread was at the `cause`
  uint32_t cause;    // a definition
  uint32_t timed_steps;
  std::array<char, 8> reserved;
};

/// How much of the parameters that a reducer has hooked was reduced in a step's backward passes.
enum class Reducer : uint8_t { kNothing, kPart, kAll };

/// Steps in a row in which one optimizer updated the same parameters, and they were reduced alike.
/// The number counts these runs.
struct UpdatesBody {
  int64_t first_ns;
  int64_t by_hand;  // the most elements that a step had reduced for it other than by a reducer
  uint32_t first_step;
  uint32_t steps;
  uint32_t caller;  // these two are definitions
  uint32_t parameters;
  uint32_t first_pass;  // these two count the backward passes that reduced something
  uint32_t passes_per_step;
  uint32_t steps_by_hand;  // earlier ones of the process, in which `by_hand` was enough
  uint8_t optimizer;
  Reducer reducer;
  bool is_short;  // `by_hand` was less than what no reducer had reduced
  char reserved;
};

/// The exception that the main thread is handling, or by which the process ends. It is removed
/// when it no longer holds, and the number counts them.
struct ExceptionBody {
  int64_t seen_ns;  // first
  uint32_t definition;
  bool is_fatal;
  std::array<char, 35> reserved;
};

/// Runs of samples in which a thread's stack stayed the same. The cell's number is the first one's
/// start in milliseconds, and the last lasts until the thread's next cell begins.
struct SamplesBody {
  static constexpr size_t kRuns = 7;
  static constexpr int kWholeShare = 15;

  uint32_t thread;                     // a definition
  std::array<uint32_t, kRuns> stacks;  // definitions; none while the thread has no frames
  std::array<uint8_t, kRuns> shares;   // of the run: 4 bits on a CPU, then 4 waiting for one
  std::array<uint8_t, kRuns - 1> lengths_ms;
  std::array<char, 3> reserved;
};

/// What kind of thing a thread was seen to wait for.
enum class BlockedOn : uint8_t {
  kUnknown,
  kChild,
  kFileLock,
  kStore,
  kPeer,  // the other end of a TCP connection
  kRead,
  kWrite,
  kPoll,
  kThreadLock,  // which only a thread of the same process can release
  kSharedLock,
};

/// The newest look at a thread that waits, or at a process that it may wait for. The number is the
/// thread's id. It is rewritten in place, so each of its words must make sense by itself.
struct WaitBody {
  int64_t since_ns;  // from when each look has found the same
  int64_t seen_ns;
  uint32_t note;  // these two are definitions
  uint32_t stack;
  std::array<char, 24> reserved;
};

/// A call that makes or destroys groups. Its stamp has a status, as an event's has.
struct SetUpBody {
  int64_t start_ns;
  int64_t end_ns;   // once it is no longer pending
  uint32_t call;    // these three are definitions
  uint32_t caller;  // a site
  uint32_t error;
  uint32_t reserved;
  uint64_t place;    // among the groups that all ranks must make in the same order, or 0
  uint64_t members;  // their hash
};

/// Counts every event of one op, backend and group. Each word is rewritten by itself.
struct TotalBody {
  uint32_t key;  // a definition
  uint32_t reserved;
  uint64_t events;
  uint64_t bytes;
  uint64_t failed;
  uint64_t timed;  // the ok events with a start and an end
  uint64_t duration_ns;
};

// The next two are notes from NCCL on the event whose number they carry. They are rewritten in
// place, so each of their words must make sense by itself.

/// When an op's kernels ran, and how.
struct KernelBody {
  int64_t start_ns;           // 0 until a channel has started
  int64_t end_ns;             // counts once the status is ok
  uint64_t running_channels;  // a bit each
  std::array<char, 16> algorithm;
  std::array<char, 6> protocol;
  uint16_t channels;
};

enum class WaitingFor : uint8_t { kNothing, kGpu, kPeer, kNetwork };

/// What NCCL's proxy thread has moved to or from one peer on one channel.
struct LinkBody {
  int64_t moved_ns;
  int64_t bytes;
  int32_t peer;  // a global rank, or -1
  int32_t nccl_peer;
  uint32_t steps;
  uint32_t steps_done;
  uint8_t channel;
  bool sends;
  WaitingFor waiting_for;
  std::array<char, 13> reserved;
};

/// The unit in which a record is written. Its stamp says which body it has.
struct Cell {
  uint64_t stamp;
  union {
    EventBody event;
    DefinitionBody definition;
    ContinuationBody continuation;
    StepsBody steps;
    RangeBody range;
    PhaseBody phase;
    SummaryBody summary;
    MilestoneBody milestone;
    IncidentBody incident;
    UpdatesBody updates;
    ExceptionBody exception;
    SamplesBody samples;
    WaitBody wait;
    SetUpBody set_up;
    TotalBody total;
    KernelBody kernel;
    LinkBody link;
  };

  /// For a cell that may have been lent, whose stamp changes outside the writer's lock.
  [[nodiscard]] uint64_t loadStamp() const { return __atomic_load_n(&stamp, __ATOMIC_RELAXED); }
  [[nodiscard]] Kind kind() const { return kKindBits.get<Kind>(loadStamp()); }
  [[nodiscard]] bool holds(MarkerKind marker) const {
    return kind() == Kind::kMarker && kMarkerKindBits.get<MarkerKind>(stamp) == marker;
  }
  [[nodiscard]] uint64_t number() const { return kNumberBits.get(stamp); }
};
static_assert(sizeof(Cell) == kCellBytes);

/// Stores a word so that a reader who sees it also sees every earlier write.
template <typename T>
void publish(T& word, T value) {
  std::atomic_ref<T>(word).store(value, std::memory_order_release);
}

/// Stores a stamp so that a reader who sees any later write also sees the stamp.
inline void retract(Cell& cell, uint64_t stamp) {
  publish(cell.stamp, stamp);
  std::atomic_thread_fence(std::memory_order_release);
}

}  // namespace commlens::record
