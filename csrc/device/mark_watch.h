#pragma once

#include <cstdint>
#include <deque>
#include <map>

#include "device/anchor.h"
#include "device/gpu.h"
#include "device/mark.h"

namespace commlens::device {

/// Finds out when streams come to their marks. For one thread.
class MarkWatch {
 public:
  explicit MarkWatch(const Gpu& gpu) : gpu_(gpu), anchor_(gpu) {}

  /// A stream's marks must come in the order in which they were placed.
  void add(Mark mark);
  /// Gives their times to the marks that have been reached. It asks about none that is behind an
  /// unreached one, since the job's threads need the driver too.
  void look();
  /// How long the next look can wait, but no longer than `most_ns`.
  [[nodiscard]] int64_t patienceNs(int64_t most_ns);
  [[nodiscard]] bool wantsTimedMarksSoon(int64_t now_ns) const;
  /// Stops asking about the marks that nobody else holds.
  void forgetUnused();

 private:
  struct Queue {
    std::deque<Mark> marks;
    size_t polled = 0;
    size_t timed = 0;
    int64_t unreached_ns = 0;  // when the first was last found so
  };

  void look(Queue& queue);

  const Gpu& gpu_;
  Anchor anchor_;
  std::map<Stream, Queue> streams_;
  int64_t changed_ns_ = 0;       // when a mark last came or was reached
  int64_t anchoring_until_ = 0;  // by when the looks for the anchor's sake will have been earned
};

}  // namespace commlens::device
