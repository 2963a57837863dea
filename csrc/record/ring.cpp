#include "record/ring.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace commlens::record {
namespace {

constexpr uint32_t cellsIn(size_t file_bytes) {
  return static_cast<uint32_t>(std::min<size_t>((file_bytes - kHeaderBytes) / kCellBytes, kNoCell));
}

constexpr size_t bytesFor(uint32_t cells) {
  return kHeaderBytes + (size_t{cells} * kCellBytes);
}

// A short run leaves a small file, and a long one asks the kernel once in 4,681 ops.
constexpr uint32_t kGrowthCells = (256 << 10) / kCellBytes;
constexpr uint32_t kMostLentCells = (16 << 20) / kCellBytes;  // their index is in memory
constexpr size_t kLeastPreparedBytes = size_t{256} << 10;  // a burst of ops between two heartbeats
constexpr size_t kMostPreparedBytes = size_t{1} << 20;

bool outlivesTheWrap(const Cell& marker) {
  return marker.holds(MarkerKind::kSamples) || marker.holds(MarkerKind::kMilestone) ||
         marker.holds(MarkerKind::kIncident) || marker.holds(MarkerKind::kWait);
}

}  // namespace

Ring::Ring(Storage& storage, std::function<void(std::error_code)> on_full)
    : storage_(storage),
      handover_(storage.handover()),
      on_full_(std::move(on_full)),
      header_(reinterpret_cast<Header*>(storage.data())),
      cells_(reinterpret_cast<Cell*>(storage.data() + kHeaderBytes)),
      limit_(cellsIn(storage.limitBytes())),
      size_(cellsIn(kMinBytes)) {
  if (storage.limitBytes() < kMinBytes) {
    throw std::system_error(std::make_error_code(std::errc::invalid_argument));
  }
  if (const auto error = storage_.reserve(bytesFor(size_))) {
    throw std::system_error(error);
  }
  header_->cells = size_;
}

uint32_t Ring::claim() {
  for (uint64_t claims = header_->claims + 1;; ++skipped_, ++claims) {
    advance();
    const uint32_t index = cursor_;
    cursor_.store(index + 1, std::memory_order_relaxed);
    Cell& cell = cells_[index];
    const Kind kind = cell.kind();
    const bool in_use = kind == Kind::kDefinition || kind == Kind::kContinuation ||
                        kind == Kind::kClaimed || (kind == Kind::kMarker && outlivesTheWrap(cell));
    if (!in_use && (crowded_ || !kFollowedBit.get<bool>(cell.stamp))) {
      noteChange(index);
      evict(cell);
      publish(header_->cursor, uint64_t{index} + 1);
      publish(header_->claims, claims);
      return index;
    }
  }
}

void Ring::advance() {
  if (cursor_ < size_ || grow()) {
    return;
  }
  // When followed events take nearly all the room, they too go for one lap. That keeps a claim's
  // cost constant on average, and makes sure that there always is a cell to find.
  crowded_ = skipped_ > lent_ + ((size_ - lent_) / 4 * 3);
  skipped_ = 0;
  cursor_ = 0;
  ++laps_;
}

[[gnu::noinline]] bool Ring::grow() {
  if (size_ == limit_) {
    return false;
  }
  const uint32_t size = size_ + std::min(kGrowthCells, limit_ - size_);
  if (const auto error = storage_.reserve(bytesFor(size))) {
    limit_ = size_;
    on_full_(error);
    return false;
  }
  size_ = size;
  publish(header_->cells, uint64_t{size});
  return true;
}

void Ring::prepare() {
  const uint32_t cursor = cursor_;
  const std::optional<uint32_t> earlier = std::exchange(prepared_at_, cursor);
  if (earlier == cursor) {
    return;
  }
  const uint32_t moved = cursor - earlier.value_or(cursor);  // huge after a wrap
  const size_t to = bytesFor(cursor) +
                    std::clamp(8 * kCellBytes * moved, kLeastPreparedBytes, kMostPreparedBytes);
  const size_t first = bytesFor(cellsIn(kMinBytes));
  const size_t limit = bytesFor(cellsIn(storage_.limitBytes()));
  const size_t step = kGrowthCells * kCellBytes;
  const size_t steps = (std::max(to, first) - first + step - 1) / step;
  // grow() meets the same error, and reports it.
  std::ignore = storage_.reserve(std::min(first + (steps * step), limit));
  // By whole steps, so that most beats make no call.
  storage_.populate(first + (steps * step));
}

void Ring::evict(Cell& cell) {
  const uint64_t stamp = cell.stamp;
  const bool is_range = cell.holds(MarkerKind::kRange);
  const bool is_set_up = cell.holds(MarkerKind::kSetUp);
  const bool is_updates = cell.holds(MarkerKind::kUpdates);
  const bool is_exception = cell.holds(MarkerKind::kException);
  retract(cell, makeStamp(Kind::kClaimed, 0));
  if (is_updates) {
    release(cell.updates.caller);
    release(cell.updates.parameters);
  }
  if (is_exception) {
    release(cell.exception.definition);
  }
  if (is_set_up) {
    for (const uint32_t used : {cell.set_up.call, cell.set_up.caller, cell.set_up.error}) {
      release(used);
    }
  }
  if (is_range) {
    release(cell.range.name);
  }
  if (kKindBits.get<Kind>(stamp) == Kind::kEvent) {
    release(kCallBits.get<uint32_t>(cell.event.call));
    if (kStatusBits.get<Status>(stamp) == Status::kFailed) {
      release(cell.event.outcome);
    }
  }
}

bool Ring::makeRoom(size_t payload_bytes) {
  const size_t needed = (payload_bytes / sizeof(ContinuationBody::payload) * 8) + lent_;
  while (size_ < needed && needed <= limit_ && grow()) {
  }
  return size_ >= needed;
}

size_t Ring::cellsFor(size_t payload_bytes) {
  constexpr size_t kFirst = sizeof(DefinitionBody::payload);
  constexpr size_t kLater = sizeof(ContinuationBody::payload);
  return 1 + ((std::max(payload_bytes, kFirst) - kFirst + kLater - 1) / kLater);
}

bool Ring::lend(Spare& spare) {
  // What is left must hold the totals and one event's definitions, also if the disk fills up.
  const uint32_t needed = lent_ + (lent_ / 8) + (cellsIn(kMinBytes) / 4 * 3);
  while (size_ < needed && grow()) {
  }
  if (size_ < needed || lent_ >= mostLent()) {
    return false;
  }
  spare.push_back(claim());
  ++lent_;
  return true;
}

uint32_t Ring::mostLent() const {
  return std::min(limit_ / 8, kMostLentCells);
}

uint32_t Ring::define(std::string_view payload, const Uses& uses, Spare* spare) {
  const auto take = [&] {
    if (spare == nullptr) {
      return claim();
    }
    const uint32_t index = spare->back();
    spare->pop_back();
    return index;
  };
  const uint64_t events = std::atomic_ref(header_->events);
  const uint32_t head = take();
  DefinitionBody& body = cells_[head].definition;
  body = {.next = kNoCell,
          .length = static_cast<uint32_t>(payload.size()),
          .users = 1,
          .uses = uses,
          .payload = {}};
  payload.remove_prefix(payload.copy(body.payload.data(), body.payload.size()));

  for (uint32_t* link = &body.next; !payload.empty();) {
    *link = take();
    Cell& cell = cells_[*link];
    ContinuationBody& part = cell.continuation;
    part = {.next = kNoCell, .payload = {}};
    payload.remove_prefix(payload.copy(part.payload.data(), part.payload.size()));
    publish(cell.stamp, makeStamp(Kind::kContinuation, events));
    link = &part.next;
  }
  publish(cells_[head].stamp, kLapBits.with(makeStamp(Kind::kDefinition, events), laps_.load()));
  return head;
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than a stack, whose depth is limited.
void Ring::release(uint32_t definition, Spare* spare) {
  if (definition == kNoCell || --cells_[definition].definition.users > 0) {
    return;
  }
  const DefinitionBody& body = cells_[definition].definition;
  // A definition begins as a continuation does, with the next cell.
  for (uint32_t part = definition; part != kNoCell; part = cells_[part].continuation.next) {
    retract(cells_[part], spare == nullptr ? 0 : makeStamp(Kind::kClaimed, 0));
    if (spare != nullptr) {
      spare->push_back(part);
    }
  }
  for (const uint32_t used : body.uses) {
    release(used, spare);
  }
}

}  // namespace commlens::record
