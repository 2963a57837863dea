#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "device/anchor.h"
#include "device/gpu.h"
#include "device/mark.h"
#include "device/timed_op.h"

namespace commlens::device {

/// Follows the timed ops of one GPU from a thread of its own. Any thread may call it. A query can
/// hang on the driver's lock, so that thread holds none of ours meanwhile.
class Timer {
 public:
  /// How stale the record may be. The times themselves come from the GPU.
  static constexpr std::chrono::milliseconds kPeriod{10};
  static constexpr std::chrono::seconds kSettleLimit{1};
  static constexpr int kMaxShadows = 256;

  /// With `always_timed`, marks have times even where that can slow the job.
  explicit Timer(std::unique_ptr<Gpu> gpu, bool always_timed = false);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer();

  [[nodiscard]] bool timed() const { return timed_; }
  [[nodiscard]] bool canMark(Stream stream) const { return !stopped_ && !gpu_->capturing(stream); }
  /// Null when too many are in use.
  [[nodiscard]] Mark mark(Stream stream) { return marks_.place(stream); }
  /// A mark just behind an event on a stream that we can't reach. Null if that can't be had.
  [[nodiscard]] Mark markBehind(Event event, Communicator& communicator);

  void follow(std::shared_ptr<TimedOp> timed_op);
  void addWait(std::shared_ptr<TimedOp> timed_op, Wait wait);
  void addEnd(std::shared_ptr<TimedOp> timed_op, Mark end);
  void addJoin(std::shared_ptr<TimedOp> timed_op, Mark join);
  /// Nobody can wait for the timed op any more.
  void drop(std::shared_ptr<TimedOp> timed_op);

  /// Returns once what the GPU has finished is reported, or after kSettleLimit.
  void settle();
  /// Settles, and then makes no more calls to the driver, which may be about to shut down.
  void stop();
  /// In a forked child, which has no such thread and may find the lock held.
  void abandon() { stopped_ = true; }

 private:
  struct Message {
    std::shared_ptr<TimedOp> timed_op;
    bool is_new = false;
    std::optional<Wait> wait;
    Mark end;
    Mark join;
    bool drop = false;
  };
  struct Lane {
    std::weak_ptr<Communicator> communicator;
    int64_t last_end_ns = 0;
    uint64_t queued_in_round = 0;
  };

  void post(Message message);
  void run();
  void receive(Message& message);
  void observe();
  void advance();
  Lane& laneOf(const TimedOp& timed_op);

  std::unique_ptr<Gpu> gpu_;
  bool timed_;
  MarkPool marks_;
  std::atomic<int> shadows_left_;
  std::atomic<bool> stopped_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Message> inbox_;
  uint64_t rounds_begun_ = 0;
  uint64_t rounds_done_ = 0;
  uint64_t rounds_wanted_ = 0;

  // The thread's own.
  Anchor anchor_;
  std::vector<std::shared_ptr<TimedOp>> timed_ops_;  // in the order of their launch
  std::map<std::pair<const Communicator*, int64_t>, Lane> lanes_;
  uint64_t round_ = 0;

  std::thread thread_;
};

}  // namespace commlens::device
