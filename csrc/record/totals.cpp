#include "record/totals.h"

#include <algorithm>

#include "record/packer.h"

namespace commlens::record {
namespace {

constexpr size_t kMostTotalsBytes = size_t{2} << 20;

bool isTimed(uint64_t stamp) {
  return kStatusBits.get<Status>(stamp) == Status::kOk &&
         hasMomentBit(Moment::kStart).get<bool>(stamp) &&
         hasMomentBit(Moment::kEnd).get<bool>(stamp);
}

}  // namespace

Totals::Cells::iterator Totals::find(const Call& call, const Shared* group) {
  key_.first = group != nullptr ? group->hash : 0;
  key_.second.clear();
  Packer(key_.second).tuple(call.op, call.backend);
  return cells_.find(key_);
}

bool Totals::makeRoom(const Shared& group) {
  const size_t bytes = bytes_ + group.payload.size() + key_.second.size() + (3 * kCellBytes);
  if (bytes > kMostTotalsBytes || !ring_.makeRoom(2 * bytes)) {
    return false;
  }
  bytes_ = bytes;
  return true;
}

uint32_t Totals::add(uint32_t group) {
  const uint32_t key = ring_.define(key_.second, {group, kNoCell, kNoCell});
  const uint32_t index = ring_.claim();
  ring_[index].total = {.key = key};
  publish(ring_[index].stamp, kTotalBit.with(makeStamp(Kind::kClaimed, 0), true));
  return cells_[key_] = index;
}

void recount(TotalBody& total, const EventBody& event, uint64_t before, uint64_t after) {
  const bool failed = kStatusBits.get<Status>(after) == Status::kFailed;
  if (failed != (kStatusBits.get<Status>(before) == Status::kFailed)) {
    publish(total.failed, failed ? total.failed + 1 : total.failed - 1);
  }
  if (isTimed(after) && !isTimed(before)) {
    const int64_t duration_ns = event.ns(Moment::kEnd) - event.ns(Moment::kStart);
    publish(total.duration_ns, total.duration_ns + std::max<int64_t>(duration_ns, 0));
    publish(total.timed, total.timed + 1);
  }
}

}  // namespace commlens::record
