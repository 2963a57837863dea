#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "device/gpu.h"

namespace commlens::device {

/// How the time at which a stream comes to a mark is found.
enum class Precision : uint8_t {
  kTimed,   // the GPU notes it
  kPolled,  // our thread asks many times a millisecond
  kLoose,   // it asks once a period, which is enough to tell an op that hangs
};

/// A point in a stream.
struct MarkState {
  Event event = nullptr;
  Stream stream = nullptr;
  Precision precision = Precision::kLoose;
  int64_t placed_from_ns = 0;  // the host's clock just before it was put in the stream
  int64_t placed_by_ns = 0;    // and just after

  // The rest is for the timer's thread, which fills it in once the stream has come to the mark.
  std::optional<int64_t> ns;
  int64_t late_ns = 0;         // how much sooner that may have been, if it is not timed
  int64_t gpu_ns = 0;          // these two if it is
  int64_t clock_error_ns = 0;  // of `ns`

  [[nodiscard]] bool timed() const { return precision == Precision::kTimed; }
  /// `ns`, but exact in its distance from an `earlier` mark if both are timed.
  [[nodiscard]] int64_t nsAfter(const MarkState* earlier) const;
};

using Mark = std::shared_ptr<MarkState>;

/// Reuses events, since destroying one can hang behind a stuck kernel. Any thread may call it, and
/// it must outlive its marks.
class MarkPool {
 public:
  /// Enough for a host that is 4,096 ops ahead of its GPU.
  static constexpr size_t kMaxMarks = 16'384;

  MarkPool(const Gpu& gpu, bool timed) : gpu_(gpu), timed_(timed) {}

  /// Null when kMaxMarks are in use.
  [[nodiscard]] Mark place(Stream stream, Precision precision);
  /// In a forked child, which may find the lock held, marks are no longer taken back.
  void abandon() { abandoned_ = true; }

 private:
  Mark take();

  const Gpu& gpu_;
  bool timed_;
  std::atomic<bool> abandoned_ = false;
  std::mutex mutex_;
  std::vector<std::unique_ptr<MarkState>> spare_;
  size_t made_ = 0;
};

}  // namespace commlens::device
