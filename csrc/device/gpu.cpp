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

/// Makes a context current, and puts the thread back as it was afterwards. Without the relaxed
/// mode, a query here would ruin a graph that any other thread is capturing.
class ContextGuard {
 public:
  explicit ContextGuard(void* context) {
    check(driver().push_context(context));
    driver().exchange_capture_mode(&mode_);
  }
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;
  ~ContextGuard() {
    driver().exchange_capture_mode(&mode_);
    void* context = nullptr;
    driver().pop_context(&context);
  }

 private:
  int mode_ = Driver::kCaptureModeRelaxed;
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

bool Gpu::reached(EventHandle event) const {
  const ContextGuard guard(context_);
  const int result = driver().query_event(event);
  if (result == Driver::kNotReady) {
    return false;
  }
  check(result);
  return true;
}

int64_t Gpu::elapsedNs(EventHandle from, EventHandle to) const {
  const ContextGuard guard(context_);
  float elapsed_ms = 0;
  check(driver().elapsed_ms(&elapsed_ms, from, to));
  return std::llround(static_cast<double>(elapsed_ms) * 1e6);
}

}  // namespace commlens::device
