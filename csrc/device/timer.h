// Device timing: the job's threads record CUDA events, and one of ours turns them into times.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "device/cuda_event.h"
#include "device/cuda_event_poller.h"
#include "device/gpu.h"
#include "device/policy.h"
#include "device/timed_op.h"

namespace commlens::device {

/// Follows the timed ops of one GPU from a thread of its own. Any thread may call it. A query can
/// hang on the driver's lock, so that thread holds none of ours meanwhile.
class Timer {
 public:
  /// How stale the record may be. The times themselves come from the CUDA events.
  static constexpr std::chrono::milliseconds kPeriod{10};
  static constexpr std::chrono::seconds kSettleLimit{1};

  /// `step` gives the number of the step that the job is launching.
  Timer(std::unique_ptr<Gpu> gpu, Level level, std::function<uint64_t()> step);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer();

  void setLevel(Level level) { level_ = level; }

  [[nodiscard]] bool canRecordOn(Stream stream) const {
    return !stopped_ && !gpu_->capturing(stream);
  }
  /// Records a CUDA event. Null when too many are in use, or if it would be less precise than
  /// `least`.
  [[nodiscard]] CudaEventPtr recordEvent(Stream stream, StreamRole role,
                                         Precision least = Precision::kLoose);

  void follow(std::shared_ptr<TimedOp> timed_op);
  void addWait(std::shared_ptr<TimedOp> timed_op, Wait wait);
  void addJoin(std::shared_ptr<TimedOp> timed_op, CudaEventPtr join);
  /// Nobody can wait for the timed op any more.
  void drop(std::shared_ptr<TimedOp> timed_op);
  /// Has the timer's thread call `action` once the event has a time or never will, and the ops that
  /// were launched before it have been reported as far as they can be.
  void whenReached(CudaEventPtr event, std::function<void()> action);

  /// Returns once what the GPU has finished is reported, or after kSettleLimit.
  void settle();
  /// Settles, and then makes no more calls to the driver, which may be about to shut down.
  void stop();
  /// In a forked child, which has no such thread and may find the lock held.
  void abandon();

 private:
  struct Message {
    std::shared_ptr<TimedOp> timed_op;
    bool is_new = false;
    std::optional<Wait> wait;
    std::optional<Wait> join;
    bool drop = false;
  };
  struct Action {
    CudaEventPtr event;
    std::function<void()> call;
  };
  struct Inbox {
    std::vector<CudaEventPtr> events;
    std::vector<Message> messages;
    std::vector<Action> actions;
  };
  using SequenceId = std::pair<const Communicator*, int64_t>;
  struct Sequence {
    std::weak_ptr<Communicator> communicator;
    Bound last_end;
    uint64_t queued_in_round = 0;
  };

  [[nodiscard]] bool hasFewQueues() const { return few_queues_ && level_ != Level::kAlways; }
  [[nodiscard]] Precision precisionFor(StreamRole role);
  [[nodiscard]] bool mayOverlapAnOp();
  [[nodiscard]] bool isUrgent(const CudaEvent& event) const;
  void post(Message message);
  void run();
  void work(Inbox inbox, bool reports);
  void receive(Message& message);
  void advance();
  void act(int64_t until_ns);
  void actOnAll();
  void abandonEvents();
  Sequence& sequenceOf(const TimedOp& timed_op);

  std::unique_ptr<Gpu> gpu_;
  std::atomic<Level> level_;
  std::function<uint64_t()> step_;
  size_t queues_;
  std::atomic<bool> few_queues_;  // below the default, or fewer than the streams with events
  CudaEventPool timed_events_{*gpu_, /*timed=*/true};
  CudaEventPool untimed_events_{*gpu_, /*timed=*/false};
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> stopped_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  Inbox inbox_;
  std::set<Stream> streams_;
  std::map<SequenceId, std::weak_ptr<TimedOp>> overlapping_;  // with few queues, the last of each
  bool sleeping_ = false;    // for so long that a polled event must wake the thread
  bool wants_timed_ = true;  // and a timed one too
  bool working_ = false;
  uint64_t rounds_begun_ = 0;  // only those that report
  uint64_t rounds_done_ = 0;
  uint64_t rounds_wanted_ = 0;

  // The thread's own.
  CudaEventPoller poller_;
  std::vector<std::shared_ptr<TimedOp>> timed_ops_;  // in the order of their launch
  std::deque<Action> actions_;
  std::map<SequenceId, Sequence> sequences_;
  uint64_t round_ = 0;

  std::thread thread_;
};

}  // namespace commlens::device
