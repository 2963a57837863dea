#include "device/gpu.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "device/driver.h"

namespace commlens::device {
namespace {

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

void check(int result) {
  if (result != 0) {
    const char* name = nullptr;
    driver().get_error_name(result, &name);
    const std::string text = name != nullptr ? name : "CUDA error " + std::to_string(result);
    if (std::ranges::count(Driver::kFaults, result) > 0) {
      throw GpuFault(text);
    }
    throw std::runtime_error(text);
  }
}

/// False for an event that the GPU has yet to reach.
bool isReady(int result) {
  if (result == Driver::kNotReady) {
    return false;
  }
  check(result);
  return true;
}

/// Makes a context current, and puts the thread back as it was afterwards. In a thread that is
/// launching work on that GPU, it is current already.
class ContextGuard {
 public:
  explicit ContextGuard(void* context) {
    void* current = nullptr;
    check(driver().get_context(&current));
    if (current != context) {
      check(driver().push_context(context));
      pushed_ = true;
    }
  }
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;
  ~ContextGuard() {
    if (pushed_) {
      void* context = nullptr;
      driver().pop_context(&context);
    }
  }

 private:
  bool pushed_ = false;
};

}  // namespace

std::unique_ptr<Gpu> Gpu::open(int ordinal) {
  int device = 0;
  unsigned flags = 0;
  int active = 0;
  if (!driver().complete || driver().get_device(&device, ordinal) != 0 ||
      driver().get_context_state(device, &flags, &active) != 0 || active == 0) {
    return nullptr;
  }
  void* context = nullptr;
  check(driver().retain_context(&context, device));
  return std::unique_ptr<Gpu>(new Gpu(context));
}

EventHandle Gpu::createEvent(bool timed) const {
  const ContextGuard guard(context_);
  EventHandle event = nullptr;
  check(driver().create_event(&event, timed ? 0 : Driver::kEventWithoutTiming));
  return event;
}

bool Gpu::capturing(Stream stream) const {
  const ContextGuard guard(context_);
  int status = 0;
  // The default stream answers with an error when using it would disturb another's capture.
  return driver().is_capturing(stream, &status) != 0 || status != 0;
}

void Gpu::record(EventHandle event, Stream stream) const {
  const ContextGuard guard(context_);
  check(driver().record_event(event, stream));
}

void Gpu::attachThisThread() const {
  // Without the relaxed mode, a query would ruin a graph that any other thread is capturing.
  int mode = Driver::kCaptureModeRelaxed;
  check(driver().exchange_capture_mode(&mode));
  check(driver().push_context(context_));
}

bool Gpu::reached(EventHandle event) {
  return isReady(driver().query_event(event));
}

std::optional<int64_t> Gpu::elapsedNs(EventHandle from, EventHandle to) {
  float elapsed_ms = 0;
  return isReady(driver().elapsed_ms(&elapsed_ms, from, to))
             ? std::optional<int64_t>(std::llround(static_cast<double>(elapsed_ms) * 1e6))
             : std::nullopt;
}

}  // namespace commlens::device
