#include "hook/timers.h"

#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <map>
#include <utility>

#include "hook/hook.h"
#include "process/fork.h"
#include "process/ranges.h"

namespace commlens {
namespace {

using Timers = std::map<int, device::Timer*>;

std::atomic<device::Level> timing_level = device::Level::kOff;

/// Guarded by forkSafeMutex<Timers>().
Timers& timers() {
  static auto* made = new Timers;
  return *made;
}

[[maybe_unused]] const int kAbandonsAtFork = pthread_atfork(nullptr, nullptr, [] {
  for (const auto& [ordinal, timer] : std::exchange(timers(), {})) {
    timer->abandon();
  }
});

Timers currentTimers() {
  const std::scoped_lock lock(forkSafeMutex<Timers>());
  return timers();
}

}  // namespace

device::Timer* timerFor(int ordinal) {
  if (timing_level == device::Level::kOff) {
    return nullptr;
  }
  const std::scoped_lock lock(forkSafeMutex<Timers>());
  if (const auto found = timers().find(ordinal); found != timers().end()) {
    return found->second;
  }
  auto gpu = device::Gpu::open(ordinal);
  if (!gpu) {
    return nullptr;
  }
  if (timers().empty()) {
    std::atexit(stopDeviceTiming);  // later than CUDA's own handler, so it runs sooner
  }
  return timers()[ordinal] = new device::Timer(std::move(gpu), timing_level, stepInLaunch);
}

void setDeviceTiming(device::Level level) {
  timing_level = level;
  for (const auto& [ordinal, timer] : currentTimers()) {
    timer->setLevel(level);
  }
}

void settleDevices() {
  for (const auto& [ordinal, timer] : currentTimers()) {
    timer->settle();
  }
}

void stopDeviceTiming() {
  timing_level = device::Level::kOff;
  for (const auto& [ordinal, timer] : currentTimers()) {
    timer->stop();
  }
}

}  // namespace commlens
