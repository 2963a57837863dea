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

/// The marks on the caller's stream on either side of its wait().
struct Wait {
  Mark before;
  Mark after;
  int rounds_held = 0;  // that found the stream between the two
};

/// An op on its way through a GPU, or a batch of ops that start and end together. The caller fills
/// it in and hands it to the Timer, whose thread alone uses it from then on, but for ended() and
/// `report`.
class TimedOp {
 public:
  static constexpr int64_t kCollectives = -1;

  std::function<void(const record::Update&)> report;
  std::shared_ptr<Communicator> communicator;
  /// NCCL runs a lane's ops one after the other: kCollectives, or the peer of a lone send or recv.
  int64_t lane = kCollectives;
  bool blocking = false;  // the caller's stream goes no further until the op has ended
  Mark ready;             // the caller's stream has come to the op
  Mark end;               // null if only the caller's wait can tell
  std::optional<Wait> wait;
  bool dropped = false;  // nobody can wait for it any more

  /// Any thread may ask.
  [[nodiscard]] bool ended() const { return ended_; }
  /// Nothing is left to report.
  [[nodiscard]] bool settled() const { return ended_ && !wait; }
  /// Known only where it is more than an upper bound.
  [[nodiscard]] std::optional<int64_t> exactEndNs() const { return exact_end_ns_; }

  /// Reports what the marks reached so far show. `ahead_end_ns` is when the op before it in the
  /// lane ended, and `queued` says that one has yet to.
  void advance(const Anchor& anchor, int64_t ahead_end_ns, bool queued);
  void fail(std::string_view reason);

 private:
  [[nodiscard]] const MarkState* closingMark() const;
  void awaitAnchor();
  void reportEnd(const Anchor& anchor, int64_t ahead_end_ns);
  void reportWait(const Anchor& anchor);
  void finish(const record::Update& update);

  std::optional<int64_t> ready_ns_;
  std::optional<int64_t> start_ns_;
  std::optional<int64_t> exact_end_ns_;
  std::optional<int64_t> unplaced_since_ns_;
  bool overtook_ = false;
  std::atomic<bool> ended_ = false;
};

}  // namespace commlens::device
