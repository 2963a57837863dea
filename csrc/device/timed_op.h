#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "device/anchor.h"
#include "device/communicator.h"
#include "device/mark.h"
#include "record/writer.h"

namespace commlens::device {

class Timer;

/// The marks on the caller's stream on either side of its wait().
struct Wait {
  Mark before;
  Mark after;
  bool exposed = true;  // it is a compute stream
  int rounds_held = 0;  // that found the stream between the two
};

/// An op on its way through a GPU, or a batch of ops that start and end together. The caller fills
/// it in and hands it to the Timer, whose thread alone uses it from then on, but for ended(),
/// `awaited` and `report`.
class TimedOp {
 public:
  static constexpr int64_t kCollectives = -1;

  std::function<void(const record::Update&)> report;
  const Timer* timer = nullptr;
  std::shared_ptr<Communicator> communicator;
  int64_t launch_ns = 0;
  /// NCCL runs a lane's ops one after the other: kCollectives, or the peer of a lone send or recv.
  int64_t lane = kCollectives;
  bool blocking = false;  // a compute stream goes no further until the op has ended
  Mark ready;             // the caller's stream has come to the op
  Mark end;               // null if only the caller's wait can tell
  std::optional<Wait> wait;
  Mark join;  // a compute stream has come to wait for the side stream that has the op
  std::atomic_flag awaited;  // a compute stream has been made to wait for it
  bool dropped = false;      // nobody can wait for it any more

  /// Any thread may ask.
  [[nodiscard]] bool ended() const { return ended_; }
  /// Nothing is left to report.
  [[nodiscard]] bool settled() const { return ended_ && !wait && !join; }
  /// Known only where it is more than an upper bound.
  [[nodiscard]] std::optional<int64_t> exactEndNs() const { return exact_end_ns_; }

  /// Reports what the marks reached so far show. `ahead_end_ns` is when the op before it in the
  /// lane ended, and `queued` says that one has yet to.
  void advance(const Anchor& anchor, int64_t ahead_end_ns, bool queued);
  /// The same for marks without times. Those that it reports are when it looked.
  void advanceUntimed();
  void fail(std::string_view reason);
  /// Leaves it a launch, unless its end has been reported.
  void giveUp();

 private:
  [[nodiscard]] const MarkState* closingMark() const;
  void awaitAnchor();
  void reportEnd(const Anchor& anchor, int64_t ahead_end_ns);
  void reportWait(const Anchor& anchor);
  void reportJoin(const Anchor& anchor);
  void reportStart(int64_t start_ns);
  void finish(const record::Update& update);

  std::optional<int64_t> ready_ns_;
  std::optional<int64_t> start_ns_;
  std::optional<int64_t> exact_end_ns_;
  std::optional<int64_t> end_ns_;
  std::optional<int64_t> unplaced_since_ns_;
  std::optional<int64_t> seen_blocked_ns_;
  int rounds_joined_ = 0;
  bool overtook_ = false;
  std::atomic<bool> ended_ = false;
};

}  // namespace commlens::device
