#include "record/heartbeat.h"

#include <condition_variable>
#include <future>
#include <mutex>
#include <utility>

#include "record/background.h"
#include "record/clock.h"
#include "record/pace.h"

namespace commlens::record {
namespace {

void holdRobustly(pthread_mutex_t& mutex) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&mutex, &attributes);
  pthread_mutexattr_destroy(&attributes);
  pthread_mutex_lock(&mutex);
}

void beatUntil(const std::stop_token& stop, Writer& writer, const std::function<void()>& also) {
  std::mutex mutex;
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex);
  const int64_t began_ns = nowNs();
  int64_t beat_ns = began_ns;
  std::chrono::milliseconds period = beatPeriod(0);
  do {
    const int64_t last_ns = std::exchange(beat_ns, nowNs());
    if (wasSuspended(beat_ns - last_ns, nanoseconds(period))) {
      writer.markSuspension(last_ns, beat_ns);
    }
    period = beatPeriod(beat_ns - began_ns);
    writer.markBeatPeriod(nanoseconds(period));
    writer.beat(beat_ns);
    writer.prepare();
    also();
  } while (!stopped.wait_for(lock, stop, period, [&] { return stop.stop_requested(); }));
}

}  // namespace

Heartbeat::Heartbeat(Writer& writer, std::function<void()> also) {
  writer.markBeatPeriod(nanoseconds(beatPeriod(0)));
  std::promise<void> holding;
  const std::future<void> held = holding.get_future();
  thread_ = std::jthread([&writer, also = std::move(also),
                          holding = std::move(holding)](const std::stop_token& stop) mutable {
    becomeBackgroundThread("commlens");
    pthread_mutex_t& alive = writer.storage().handover().alive;
    holdRobustly(alive);
    holding.set_value();
    beatUntil(stop, writer, also);
    pthread_mutex_unlock(&alive);
  });
  held.wait();
}

}  // namespace commlens::record
