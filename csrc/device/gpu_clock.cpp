#include "device/gpu_clock.h"

#include <algorithm>
#include <utility>

namespace commlens::device {
namespace {

constexpr int64_t kNsPerDriftNs = 20'000;  // 50 ppm
/// The driver gives a distance to seven digits, so within this it is good to 10 ns.
constexpr int64_t kReferenceReachNs = 100'000'000;
constexpr int64_t kTickNs = 2'000;  // an event's time is in whole ticks of about a microsecond
constexpr int64_t kTightNs = 200'000;

}  // namespace

bool GpuClock::read(CudaEvent& event) const {
  if (!reference_) {
    return Gpu::reached(event.handle);  // the GPU's clock starts there
  }
  const std::optional<int64_t> elapsed_ns = Gpu::elapsedNs(reference_->handle, event.handle);
  event.gpu_ns = reference_->gpu_ns + elapsed_ns.value_or(0);
  return elapsed_ns.has_value();
}

void GpuClock::observe(const CudaEventPtr& event, int64_t from_ns, int64_t by_ns) {
  const int64_t recorded_ns = event->recorded_from_ns - event->gpu_ns - kTickNs;
  const int64_t least_ns = from_ns - event->gpu_ns - kTickNs;
  const int64_t most_ns = by_ns - event->gpu_ns + kTickNs;
  const int64_t drift_ns = (by_ns - std::exchange(observed_ns_, by_ns)) / kNsPerDriftNs;
  least_ns_ -= drift_ns;
  most_ns_ = std::min(most_ns_ + drift_ns, most_ns);
  if (!reference_ || least_ns_ > most_ns_ || recorded_ns > most_ns_) {
    // The earlier bounds are given up, but not the offset: this event's may be milliseconds wide.
    least_ns_ = least_ns;
    most_ns_ = most_ns;
  }
  if (!reference_) {
    // An idle stream comes to an event at once, so the lower bound is usually the closer one.
    offset_ns_ = least_ns;
  }
  // A query may see an event some time after the GPU has noted it, so that bound can be wrong.
  least_ns_ = std::max(least_ns_, least_ns <= most_ns_ ? least_ns : recorded_ns);
  // The offset moves only when it must, which keeps the distances between events as they are.
  offset_ns_ = std::clamp(offset_ns_, least_ns_, most_ns_);
  if (!reference_ || event->gpu_ns - reference_->gpu_ns > kReferenceReachNs) {
    reference_ = event;
  }
}

void GpuClock::convert(CudaEvent& event) const {
  event.ns = std::max(event.gpu_ns + offset_ns_, event.recorded_from_ns);
  event.clock_error_ns = most_ns_ - least_ns_;
}

bool GpuClock::needsSync(int64_t now_ns) const {
  const int64_t drift_ns = (now_ns - observed_ns_) / kNsPerDriftNs;
  return !reference_ || most_ns_ - least_ns_ + (2 * drift_ns) > kTightNs;
}

}  // namespace commlens::device
