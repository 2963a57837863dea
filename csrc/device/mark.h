#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "device/gpu.h"

namespace commlens::device {

class MarkPool;

/// A point in a stream, whose time the GPU notes when it gets there.
struct MarkState {
  Event event = nullptr;
  Stream stream = nullptr;
  int64_t placed_from_ns = 0;  // the host's clock just before it was put in the stream
  int64_t placed_by_ns = 0;    // and just after
  bool reached = false;
};

struct ReturnMark {
  MarkPool* pool = nullptr;
  void operator()(MarkState* mark) const;
};

using Mark = std::unique_ptr<MarkState, ReturnMark>;

/// Reuses events, since destroying one can hang behind a stuck kernel. Any thread may call it, and
/// it must outlive its marks.
class MarkPool {
 public:
  /// Enough for a host that is 4,096 ops ahead of its GPU.
  static constexpr size_t kMaxMarks = 16'384;

  /// Marks that are not `timed` only tell whether they have been reached.
  explicit MarkPool(const Gpu& gpu, bool timed = true) : gpu_(gpu), timed_(timed) {}

  /// Null when kMaxMarks are in use.
  [[nodiscard]] Mark place(Stream stream);

 private:
  friend ReturnMark;
  Mark take();

  const Gpu& gpu_;
  bool timed_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<MarkState>> spare_;
  size_t made_ = 0;
};

}  // namespace commlens::device
