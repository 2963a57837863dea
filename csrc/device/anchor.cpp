#include "device/anchor.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "record/clock.h"

namespace commlens::device {
namespace {

constexpr int64_t kRefreshNs = 200'000'000;
constexpr int64_t kSpinNs = 500'000;
constexpr int kTries = 3;
constexpr int64_t kNsPerDriftNs = 20'000;  // 50 ppm
constexpr int64_t kNearbyNs = 100'000'000;

}  // namespace

void Anchor::refresh() {
  if (usable() && record::nowNs() - tried_ns_ < kRefreshNs) {
    return;
  }
  tried_ns_ = record::nowNs();
  for (int tries = 0; tries < kTries && tryOnce(); ++tries) {
  }
}

bool Anchor::tryOnce() {
  if (stream_ == nullptr) {
    stream_ = gpu_.createStream();
  }
  // On a busy GPU one may be left over. More behind it would only fill the stream.
  if (!candidate_) {
    candidate_ = marks_.place(stream_);
  }
  while (!gpu_.reached(candidate_->event)) {
    if (record::nowNs() - candidate_->placed_by_ns > kSpinNs) {
      return false;
    }
  }
  const int64_t error_ns = (record::nowNs() - candidate_->placed_from_ns) / 2;
  if (error_ns < errorNs()) {
    anchor_ns_ = candidate_->placed_from_ns + error_ns;
    anchor_error_ns_ = error_ns;
    std::swap(anchor_, candidate_);
  }
  candidate_.reset();
  return true;
}

int64_t Anchor::errorNs() const {
  return anchor_ ? anchor_error_ns_ + ((record::nowNs() - anchor_ns_) / kNsPerDriftNs) : INT64_MAX;
}

int64_t Anchor::hostNs(const MarkState& mark) const {
  return std::max(anchor_ns_ + gpu_.elapsedNs(anchor_->event, mark.event), mark.placed_from_ns);
}

int64_t Anchor::hostNs(const MarkState& mark, const MarkState& earlier, int64_t earlier_ns) const {
  const int64_t elapsed_ns = gpu_.elapsedNs(earlier.event, mark.event);
  return std::abs(elapsed_ns) < kNearbyNs ? earlier_ns + elapsed_ns : hostNs(mark);
}

}  // namespace commlens::device
