#include "process/idle.h"

#include <mutex>

#include "process/fork.h"
#include "process/ranges.h"
#include "process/recorder.h"
#include "record/clock.h"

namespace commlens {
namespace {

// A loop that polls for work comes back within this time, and then it has been idle throughout.
constexpr int64_t kPollingGapNs = 1'000'000;

/// The newest time of idleness. It is in the record's header, and earlier ones are ranges.
struct IdleSpan {
  int depth = 0;
  int64_t since_ns = 0;
  int64_t until_ns = 0;
  uint64_t events = 0;  // at its end
};

IdleSpan newest;

}  // namespace

void beginIdle() {
  record::Writer* writer = Recorder::get().writerIfMade();
  const std::scoped_lock lock(forkSafeMutex<IdleSpan>());
  if (newest.depth++ > 0 || writer == nullptr) {
    return;
  }
  const int64_t now_ns = record::nowNs();
  if (now_ns - newest.until_ns > kPollingGapNs || writer->events() != newest.events) {
    noteIdle(newest.since_ns, newest.until_ns);
    newest.since_ns = now_ns;
  }
  writer->markIdle(newest.since_ns, 0);
}

void endIdle() {
  record::Writer* writer = Recorder::get().writerIfMade();
  const std::scoped_lock lock(forkSafeMutex<IdleSpan>());
  if (newest.depth == 0) {
    return;
  }
  --newest.depth;
  if (newest.depth > 0 || writer == nullptr || newest.since_ns == 0) {
    return;
  }
  newest.until_ns = record::nowNs();
  newest.events = writer->events();
  writer->markIdle(newest.since_ns, newest.until_ns);
}

}  // namespace commlens
