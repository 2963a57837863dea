// Works out an op's start, end and exposed time from the CUDA events around it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "device/communicator.h"
#include "device/cuda_event.h"
#include "record/writer.h"

namespace commlens::device {

class Timer;

/// The CUDA events on either side of a stream's wait for an op.
struct Wait {
  CudaEventPtr before;
  CudaEventPtr after;       // null if it isn't needed to tell the op's end
  bool exposed = true;      // it is a compute stream
  bool for_this_op = true;  // and not also for others that were launched later
  bool is_certain = true;   // otherwise the call in between may not have waited at all
  int rounds_held = 0;      // that found the stream at the wait and the op running

  /// Whether the stream had to stop there. Both events must have been reached.
  [[nodiscard]] bool heldStream() const;
};

/// A time that was `late_ns` sooner at most.
struct Bound {
  int64_t ns = 0;
  int64_t late_ns = 0;

  [[nodiscard]] int64_t earliestNs() const { return ns - late_ns; }
};

/// An op on its way through a GPU, or a batch of ops that start and end together. The caller fills
/// it in and hands it to the Timer, whose thread alone uses it from then on, but for ended(),
/// `awaited`, `finished_by_ns` and `report`.
class TimedOp {
 public:
  static constexpr int64_t kCollectives = -1;

  std::function<void(const record::Update&)> report;
  const Timer* timer = nullptr;
  std::shared_ptr<Communicator> communicator;
  int64_t launch_ns = 0;
  /// NCCL runs ops with equal keys in order: kCollectives, or a lone send's or recv's peer.
  int64_t sequence_key = kCollectives;
  bool blocking = false;  // a compute stream goes no further until the op has ended
  CudaEventPtr ready;     // the caller's stream has reached the op
  CudaEventPtr end;       // null if the op's stream is out of our reach
  std::optional<Wait> wait;
  std::optional<Wait> possible_wait;  // it becomes `wait` if it is seen to hold the stream
  std::optional<Wait> join;           // of a compute stream, for the side stream that has the op
  std::atomic<bool> awaited = false;  // a compute stream has been made to wait for it
  std::atomic<int64_t> finished_by_ns = 0;  // when the backend found it finished, if it has said
  bool has_watchdog = false;                // which will say so
  bool dropped = false;                     // nobody can wait for it any more

  /// Any thread may ask.
  [[nodiscard]] bool ended() const { return ended_; }
  /// Nothing is left to report.
  [[nodiscard]] bool settled() const { return ended_ && !wait && !join && !possible_wait; }
  /// Null if it has yet to end, or its end is unknown.
  [[nodiscard]] const std::optional<Bound>& endTime() const { return end_; }

  /// Reports what the events reached so far show. `ahead` is when the op before it in the sequence
  /// ended, and `queued` says that one has yet to.
  void advance(Bound ahead, bool queued);
  void fail(std::string_view reason);
  /// Leaves it a launch, unless its end has been reported.
  void giveUp();

 private:
  void settlePossibleWait();
  void advanceToEnd(Bound ahead, bool queued);
  [[nodiscard]] bool hasDetail();
  [[nodiscard]] std::optional<Bound> findEnd();
  void reportStart(Bound ahead);
  void reportEnd(Bound ahead, Bound found);
  void reportHold(std::optional<Wait>& hold);
  void forgetWaits();
  void finish(const record::Update& update);

  std::optional<Bound> start_;
  std::optional<Bound> end_;
  std::optional<int64_t> running_since_ns_;
  bool has_detail_ = false;
  bool overtook_ = false;
  bool outwaited_ = false;
  std::atomic<bool> ended_ = false;
};

}  // namespace commlens::device
