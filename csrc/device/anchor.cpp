#include "device/anchor.h"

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

void Anchor::learn(const Mark& mark, int64_t from_ns, int64_t by_ns) {
  mark->gpu_ns =
      reference_ ? reference_->gpu_ns + gpu_.elapsedNs(reference_->event, mark->event) : 0;
  const int64_t placed_ns = mark->placed_from_ns - mark->gpu_ns - kTickNs;
  const int64_t least_ns = from_ns - mark->gpu_ns - kTickNs;
  const int64_t most_ns = by_ns - mark->gpu_ns + kTickNs;
  const int64_t drift_ns = (by_ns - std::exchange(learnt_ns_, by_ns)) / kNsPerDriftNs;
  least_ns_ -= drift_ns;
  most_ns_ = std::min(most_ns_ + drift_ns, most_ns);
  if (!reference_ || least_ns_ > most_ns_ || placed_ns > most_ns_) {
    // An idle stream comes to a mark at once, so the lower bound is usually the closer one.
    least_ns_ = offset_ns_ = least_ns;
    most_ns_ = most_ns;
  }
  // A query may see a mark some time after the GPU has noted it, so that bound can be wrong.
  least_ns_ = std::max(least_ns_, least_ns <= most_ns_ ? least_ns : placed_ns);
  // The offset moves only when it must, which keeps the distances between marks as they are.
  offset_ns_ = std::clamp(offset_ns_, least_ns_, most_ns_);
  if (!reference_ || mark->gpu_ns - reference_->gpu_ns > kReferenceReachNs) {
    reference_ = mark;
  }
}

void Anchor::convert(MarkState& mark) const {
  mark.ns = std::max(mark.gpu_ns + offset_ns_, mark.placed_from_ns);
  mark.clock_error_ns = most_ns_ - least_ns_;
}

bool Anchor::isLoose(int64_t now_ns) const {
  const int64_t drift_ns = (now_ns - learnt_ns_) / kNsPerDriftNs;
  return !reference_ || most_ns_ - least_ns_ + (2 * drift_ns) > kTightNs;
}

}  // namespace commlens::device
