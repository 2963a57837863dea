#include "record/writer.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

namespace commlens::record {
namespace {

/// Writes a moment that is not yet there, and returns the stamp that announces it.
uint64_t withMoment(EventBody& event, uint64_t stamp, Moment moment, std::optional<int64_t> ns) {
  const Bits has_moment = hasMomentBit(moment);
  if (!ns || has_moment.get<bool>(stamp)) {
    return stamp;
  }
  auto offset = static_cast<uint64_t>(std::max<int64_t>(*ns - event.launch_ns, 0));
  if (offset >= kMicrosecondsFlag) {
    offset = kMicrosecondsFlag | std::min(offset / 1000, kMicrosecondsFlag - 1);
  }
  const auto index = static_cast<size_t>(moment);
  event.moment_low[index] = static_cast<uint32_t>(offset);
  event.moment_high[index] = static_cast<uint16_t>(offset >> 32);
  return has_moment.with(stamp, true);
}

/// Without shapes it gives the most that there can be.
int64_t reducedElements(const Call& call) {
  if (call.op.find("reduce") == std::string_view::npos) {
    return 0;
  }
  uint64_t elements = 0;  // a sparse tensor's shape can be of any size
  for (const Shape shape : call.input_shapes) {
    uint64_t product = 1;
    for (const int64_t extent : shape) {
      product *= static_cast<uint64_t>(extent);
    }
    elements += product;
  }
  const auto count = static_cast<int64_t>(elements);
  return call.shapes_known && count > 0 ? count : call.bytes;
}

}  // namespace

Writer::Writer(std::unique_ptr<Storage> storage, std::string_view identity,
               std::function<void(std::error_code)> on_full)
    : storage_(std::move(storage)),
      mutex_(storage_->handover().turn),
      ring_(*storage_, std::move(on_full)),
      calls_(ring_),
      shared_(ring_),
      range_names_(ring_),
      stacks_(ring_),
      samples_(ring_, mutex_),
      history_(ring_),
      updates_(ring_),
      totals_(ring_) {
  Header& header = ring_.header();
  header.magic = kMagic;
  header.version = kFormatVersion;
  header.identity_bytes =
      static_cast<uint32_t>(identity.copy(header.identity.data(), header.identity.size()));
  header.exit_code = kUnknownExitCode;
  beat();
}

Ticket Writer::begin(const Launch& launch) {
  if (abandoned_) {
    return {};
  }
  const std::scoped_lock lock(mutex_);
  KnownCall call{
      .fingerprint = launch.fingerprint,
      .bytes = launch.call->bytes,
      .reduced_elements = reducedElements(*launch.call),
      .total = totals_.cellFor(*launch.call, launch.group, [&] { return useShared(launch.group); }),
      .async_op = launch.call->async_op};
  // The event's cell comes first, so that the cursor frees its definitions before it meets them.
  const uint32_t index = ring_.claim();
  call.definition = useCall(launch);
  call.stamp = ring_[call.definition].stamp;
  recent_[launch.fingerprint % recent_.size()] = call;
  return write(index, launch, call);
}

[[gnu::hot, gnu::flatten]] bool Writer::repeat(const Launch& launch, Ticket& ticket) {
  if (abandoned_ || launch.fingerprint == 0) {
    return false;
  }
  const std::scoped_lock lock(mutex_);
  const KnownCall& call = recent_[launch.fingerprint % recent_.size()];
  Cell& definition = ring_[call.definition];
  if (call.fingerprint != launch.fingerprint || call.stamp != definition.loadStamp()) {
    return false;
  }
  ++definition.definition.users;
  ticket = write(ring_.claim(), launch, call);
  return true;
}

Ticket Writer::write(uint32_t index, const Launch& launch, const KnownCall& call) {
  const Ticket ticket{.cell = index,
                      .total = call.total,
                      .number = ring_.header().events,
                      .on_host = launch.onHost(),
                      .in_background = launch.in_background};
  TotalBody& total = ring_[call.total].total;
  ring_.noteChange(call.total);
  publish(total.events, total.events + 1);
  publish(total.bytes, total.bytes + call.bytes);
  bytes_ += call.bytes;
  if (call.reduced_elements > 0) {
    reduced_bytes_ += call.bytes;
    updates_.addReduction(call.reduced_elements);
  }

  Cell& cell = ring_[index];
  cell.event = {.launch_ns = launch.launch_ns,
                .call = static_cast<uint32_t>(kStageBits.with(call.definition, launch.stage)),
                .outcome = launch.forward_passes,
                .seq = static_cast<uint32_t>(launch.seq.value_or(0)),
                .step = static_cast<uint32_t>(launch.step),
                .moment_low = {},
                .moment_high = {}};

  uint64_t stamp = makeStamp(Kind::kEvent, ticket.number);
  stamp = kTimingBits.with(stamp, launch.timing);
  stamp = kHasSeqBit.with(stamp, launch.seq.has_value());
  stamp = kFollowedBit.with(stamp, true);
  if (launch.onHost()) {
    stamp = hasMomentBit(Moment::kStart).with(stamp, true);
    stamp = hasMomentBit(Moment::kBlockedStart).with(stamp, !call.async_op);
  }
  publish(cell.stamp, stamp);
  publish(ring_.header().events, ticket.number + 1);
  return ticket;
}

uint32_t Writer::useCall(const Launch& launch) {
  key_ = bytesOf(launch.context());
  const size_t payload_at = key_.size();
  const auto payload = [&] { return std::string_view(key_).substr(payload_at); };
  packCall(*launch.call, Detail::kFull, key_);
  if (!ring_.makeRoom(payload().size())) {
    key_.resize(payload_at);
    packCall(*launch.call, Detail::kWithoutLists, key_);
  }
  return calls_.use(key_, [&] {
    return ring_.define(payload(),
                        {useShared(launch.group), useCaller(launch), useShared(launch.region)});
  });
}

/// The site's definition, which refers to the rest.
uint32_t Writer::useCaller(const Launch& launch) {
  if (launch.stack == nullptr && launch.thread == nullptr && launch.module == nullptr) {
    return useShared(launch.site);
  }
  return shared_.use(bytesOf(launch.caller()), [&] {
    const bool fits = launch.stack != nullptr &&
                      ring_.makeRoom(launch.stack->cells() * sizeof(ContinuationBody::payload));
    const uint32_t stack = fits ? useStack(stacks_, *launch.stack) : kNoCell;
    return ring_.define(launch.site != nullptr ? launch.site->payload : packText("").payload,
                        {stack, useShared(launch.thread), useShared(launch.module)});
  });
}

[[gnu::noinline]] uint32_t Writer::useShared(const Shared* shared) {
  if (shared == nullptr) {
    return kNoCell;
  }
  return shared_.use(bytesOf(shared->hash), [&] {
    return ring_.makeRoom(shared->payload.size())
               ? ring_.define(shared->payload, Ring::kUsesNothing)
               : kNoCell;
  });
}

Cell* Writer::find(Ticket ticket, Kind kind) {
  Cell& cell = ring_[ticket.cell];
  ring_.noteChange(ticket.cell);
  return cell.kind() == kind && cell.number() == ticket.number ? &cell : nullptr;
}

[[gnu::hot, gnu::flatten]] void Writer::update(Ticket ticket, const Update& update) {
  if (abandoned_) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  uint32_t error = kNoCell;
  if (update.status == Status::kFailed) {
    // Before the event is looked up, since making room for the text may drop the event.
    const Shared text = packText(update.error);
    error = useShared(&text);
  }
  Cell* cell = find(ticket, Kind::kEvent);
  if (cell == nullptr) {
    ring_.release(error);
    return;
  }
  const uint64_t before = cell->stamp;
  if (update.status == Status::kOk && kStatusBits.get<Status>(cell->stamp) == Status::kFailed) {
    reopen(*cell);
  }

  EventBody& event = cell->event;
  uint64_t stamp = cell->stamp;
  if (update.status && kStatusBits.get<Status>(stamp) == Status::kPending) {
    stamp = kFollowedBit.with(kStatusBits.with(stamp, *update.status), false);
    if (update.status == Status::kFailed) {
      event.outcome = std::exchange(error, kNoCell);
    }
    if (update.source && update.status == Status::kOk) {
      event.outcome = static_cast<uint32_t>(*update.source);
      stamp = kHasSourceBit.with(stamp, true);
    }
  }
  ring_.release(error);
  if (update.seq && !kHasSeqBit.get<bool>(stamp)) {
    event.seq = static_cast<uint32_t>(*update.seq);
    stamp = kHasSeqBit.with(stamp, true);
  }
  if (update.withdraw_seq) {
    stamp = kHasSeqBit.with(stamp, false);
  }
  if (update.future_taken) {
    stamp = kFutureTakenBit.with(stamp, true);
  }
  if (update.let_go) {
    stamp = kFollowedBit.with(stamp, false);
  }
  if (update.stage && kStageBits.get<Stage>(event.call) != Stage::kWaited) {
    publish(event.call, static_cast<uint32_t>(kStageBits.with(event.call, *update.stage)));
  }
  if (update.abandoned) {
    publish(event.call, static_cast<uint32_t>(kAbandonedBit.with(event.call, true)));
    publish(ring_.header().irregularities, ring_.header().irregularities + 1);
  }
  if (update.timing) {
    stamp = kTimingBits.with(stamp, *update.timing);
  }
  stamp = withMoment(event, stamp, Moment::kStart, update.start_ns);
  stamp = withMoment(event, stamp, Moment::kEnd, update.end_ns);
  stamp = withMoment(event, stamp, Moment::kBlockedStart, update.blocked_start_ns);
  stamp = withMoment(event, stamp, Moment::kBlockedEnd, update.blocked_end_ns);
  publish(cell->stamp, stamp);
  ring_.noteChange(ticket.total);
  recount(ring_[ticket.total].total, event, before, stamp);
  countBlocked(ticket, event, before, stamp);
}

[[gnu::hot, gnu::flatten]] void Writer::succeed(Ticket ticket, int64_t end_ns, bool was_blocking) {
  update(ticket, {.status = Status::kOk,
                  .end_ns = end_ns,
                  .blocked_end_ns = was_blocking ? std::optional(end_ns) : std::nullopt});
}

/// Waits that overlap, as those for DDP's buckets do, count once.
void Writer::countBlocked(const Ticket& ticket, const EventBody& event, uint64_t before,
                          uint64_t after) {
  constexpr uint64_t kBoth =
      hasMomentBit(Moment::kBlockedStart).mask() | hasMomentBit(Moment::kBlockedEnd).mask();
  if ((after & kBoth) == kBoth && (before & kBoth) != kBoth) {
    const int64_t from_ns = std::max(event.ns(Moment::kBlockedStart), blocked_until_ns_);
    blocked_until_ns_ = std::max(event.ns(Moment::kBlockedEnd), from_ns);
    blocked_ns_ += blocked_until_ns_ - from_ns;
    if (!(ticket.on_host && ticket.in_background) && recent_steps_.isInStep()) {
      recent_steps_.addSpan(Part::kBlocked, event.ns(Moment::kBlockedStart),
                            event.ns(Moment::kBlockedEnd), /*on_stream=*/!ticket.on_host);
    }
  }
}

/// Takes a failure back. This is the only time that announced bytes change, and a reader can tell
/// from the status.
void Writer::reopen(Cell& cell) {
  const uint64_t pending = kStatusBits.with(cell.stamp, Status::kPending);
  retract(cell, hasMomentBit(Moment::kEnd).with(pending, false));
  ring_.release(std::exchange(cell.event.outcome, kNoCell));
}

template <typename Fill>
void Writer::writeNote(Ticket& note, uint64_t stamp, Status status, const Fill& fill) {
  if (abandoned_) {
    return;
  }
  const uint64_t number = kNumberBits.get(stamp);
  const std::scoped_lock lock(mutex_);
  if (find(note, kKindBits.get<Kind>(stamp)) == nullptr) {
    note.cell = ring_.claim();
  } else if (note.number != number) {
    retract(ring_[note.cell], makeStamp(Kind::kClaimed, 0));
  }
  note.number = number;
  Cell& cell = ring_[note.cell];
  fill(cell);
  stamp = kStatusBits.with(stamp, status);
  publish(cell.stamp, kFollowedBit.with(stamp, status == Status::kPending));
}

void Writer::annotate(Ticket& note, uint64_t number, Status status, const KernelBody& body,
                      bool doubtful) {
  const uint64_t stamp = kDoubtfulBit.with(makeStamp(Kind::kKernel, number), doubtful);
  writeNote(note, stamp, status, [&](Cell& cell) { cell.kernel = body; });
}

void Writer::annotate(Ticket& note, uint64_t number, Status status, const LinkBody& body) {
  writeNote(note, makeStamp(Kind::kLink, number), status, [&](Cell& cell) { cell.link = body; });
}

void Writer::noteReady(uint64_t number, int64_t ready_ns) {
  Ticket note{.number = UINT64_MAX};
  writeNote(note, kReadyBit.with(makeStamp(Kind::kKernel, number), true), Status::kOk,
            [&](Cell& cell) { cell.kernel = {.start_ns = ready_ns}; });
}

void Writer::markSteps(uint64_t steps, std::optional<int64_t> end_ns) {
  if (abandoned_) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  publish(ring_.header().steps, std::max(steps, ring_.header().steps));
  if (!end_ns) {
    return;
  }
  const uint64_t step = steps - 1;
  Cell* cell = find(steps_, Kind::kMarker);
  uint64_t count =
      cell != nullptr && cell->holds(MarkerKind::kSteps) ? kCountBits.get(cell->stamp) : 0;
  if (count == 0 || count == cell->steps.end_ns.size() || steps_.number + count != step) {
    steps_ = {.cell = ring_.claim(), .number = step};
    cell = &ring_[steps_.cell];
    cell->steps = {};
    count = 0;
  }
  cell->steps.end_ns[count] = *end_ns;
  publish(cell->stamp, kCountBits.with(makeStamp(Kind::kMarker, steps_.number), count + 1));
  history_.addStep({.step = step,
                    .end_ns = *end_ns,
                    .blocked_ns = blocked_ns_,
                    .idle_ns = idle_ns_,
                    .thread = gettid(),
                    .is_marked = true});
}

Ticket Writer::beginSetUp(const SetUp& set_up, const Launch& launch) {
  if (abandoned_) {
    return {};
  }
  const Shared call = packSetUp(set_up);
  Fingerprint members;
  members.add(set_up.members.value_or(std::vector<int64_t>{}));
  const std::scoped_lock lock(mutex_);
  const Ticket ticket{.cell = ring_.claim(), .number = set_ups_++};
  Cell& cell = ring_[ticket.cell];
  cell.set_up = {.start_ns = launch.launch_ns,
                 .call = useShared(&call),
                 .caller = useCaller(launch),
                 .error = kNoCell,
                 .place = set_up.place,
                 .members = members.value()};
  const uint64_t stamp = markerStamp(MarkerKind::kSetUp, ticket.number);
  publish(cell.stamp, kFollowedBit.with(stamp, true));
  return ticket;
}

void Writer::endSetUp(Ticket ticket, int64_t end_ns, std::optional<std::string_view> error) {
  if (abandoned_) {
    return;
  }
  const Shared text = packText(error.value_or(""));
  const std::scoped_lock lock(mutex_);
  const uint32_t definition = useShared(error ? &text : nullptr);
  Cell* cell = find(ticket, Kind::kMarker);
  if (cell == nullptr || !cell->holds(MarkerKind::kSetUp)) {
    ring_.release(definition);
    return;
  }
  cell->set_up.end_ns = end_ns;
  cell->set_up.error = definition;
  const uint64_t stamp = kStatusBits.with(cell->stamp, error ? Status::kFailed : Status::kOk);
  publish(cell->stamp, kFollowedBit.with(stamp, false));
}

void Writer::addRange(std::string_view name, RangeBody body) {
  if (abandoned_) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  Cell& cell = ring_[ring_.claim()];
  name = name.substr(0, kMaxTextBytes);
  body.name = range_names_.use(name, [&] {
    const Shared text = packText(name);
    return ring_.makeRoom(text.payload.size()) ? ring_.define(text.payload, Ring::kUsesNothing)
                                               : kNoCell;
  });
  cell.range = body;
  publish(cell.stamp, markerStamp(MarkerKind::kRange, ranges_++));
}

void Writer::addPhase(const PhaseBody& body) {
  if (abandoned_) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  Cell& cell = ring_[ring_.claim()];
  cell.phase = body;
  publish(cell.stamp, markerStamp(MarkerKind::kPhase, phases_++));
  recent_steps_.addPhase(body);
}

void Writer::sumLaunches(SummaryBody& body) {
  if (abandoned_) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  body.events = static_cast<uint32_t>(ring_.header().events);
  body.bytes = bytes_;
  body.reduced_bytes = reduced_bytes_;
}

void Writer::addSummary(uint64_t step, SummaryBody body, uint64_t round, int32_t thread) {
  if (abandoned_) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  body.blocked_ns = body.blocked_ns < 0 ? -1 : blocked_ns_;
  Cell& cell = ring_[ring_.claim()];
  cell.summary = body;
  publish(cell.stamp, markerStamp(MarkerKind::kSummary, step));
  publish(ring_.header().optimizer_steps, step + 1);
  history_.addStep({.step = round,
                    .end_ns = body.end_ns,
                    .blocked_ns = body.blocked_ns < 0 ? std::nullopt : std::optional(blocked_ns_),
                    .idle_ns = idle_ns_,
                    .thread = thread});
}

void Writer::addStepEdge(const StepEdge& edge) {
  if (abandoned_) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  recent_steps_.endStep(edge);
}

void Writer::markBackward(bool is_open) {
  if (abandoned_) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  is_open ? updates_.beginBackward() : updates_.endBackward();
}

void Writer::addUpdate(const OptimizerStep& step, const Launch& launch) {
  if (abandoned_) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  updates_.addStep(step, [&] { return useCaller(launch); });
}

void Writer::markException(const std::optional<Exception>& exception, bool is_fatal) {
  if (abandoned_) {
    return;
  }
  const std::optional<Shared> packed =
      exception ? std::optional(packException(*exception)) : std::nullopt;
  const std::scoped_lock lock(mutex_);
  Ticket& ticket = exceptions_.at(is_fatal ? 1 : 0);
  if (Cell* old = find(ticket, Kind::kMarker);
      old != nullptr && old->holds(MarkerKind::kException)) {
    retract(*old, 0);
    ring_.release(old->exception.definition);
  }
  if (packed) {
    ticket = {.cell = ring_.claim(), .number = ++exceptions_marked_};
    Cell& cell = ring_[ticket.cell];
    cell.exception = {.seen_ns = nowNs(), .definition = useShared(&*packed), .is_fatal = is_fatal};
    publish(cell.stamp,
            kFollowedBit.with(markerStamp(MarkerKind::kException, ticket.number), true));
  }
}

void Writer::markIdle(int64_t since_ns, int64_t until_ns) {
  if (abandoned_) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  Header& header = ring_.header();
  if (until_ns != 0) {
    // Waits within that time are not waits of a step.
    idle_ns_ += until_ns - std::max(since_ns, std::exchange(idle_until_ns_, until_ns));
    blocked_ns_ = blocked_before_idle_ns_;
    recent_steps_.addSpan(Part::kIdle, since_ns, until_ns, /*on_stream=*/false);
  }
  blocked_before_idle_ns_ = blocked_ns_;
  publish(header.idle_since_ns, since_ns);
  publish(header.idle_until_ns, until_ns);
}

bool Writer::markJoined(const JoinedWorld& world) {
  if (abandoned_) {
    return false;
  }
  const std::scoped_lock lock(mutex_);
  Header& header = ring_.header();
  auto* slot = std::ranges::find_if(header.joined, [&](const JoinedWorld& each) {
    return each.size == 0 || each.name == world.name;
  });
  if (slot == header.joined.end()) {
    return false;
  }
  *slot = world;
  publish(header.joins, header.joins + 1);
  return true;
}

void Writer::addSamples(std::span<const Sample> samples, int64_t last_ns, int64_t now_ns,
                        int64_t period_ns) {
  if (abandoned_) {
    return;
  }
  samples_.add(samples, last_ns, now_ns);
  const std::scoped_lock lock(mutex_);
  const bool is_idle = ring_.header().idle_since_ns != 0 && ring_.header().idle_until_ns == 0;
  for (const Sample& sample : samples) {
    if (sample.stack != nullptr && !is_idle) {
      history_.addSample(sample.thread, *sample.stack, now_ns - last_ns);
    }
  }
  publish(ring_.header().sample_period_ns, period_ns);
  publish(ring_.header().sampled_ns, now_ns);
}

void Writer::setWaits(std::span<const WaitNote> notes, int64_t now_ns) {
  if (!abandoned_) {
    samples_.setWaits(notes, now_ns);
  }
}

void Writer::markPause(Pause pause) {
  if (!abandoned_) {
    publish(ring_.header().pause, pause);
  }
}

void Writer::markSampling(Sampling sampling) {
  if (!abandoned_) {
    publish(ring_.header().sampling, sampling);
  }
}

void Writer::markUnseen(uint32_t unseen) {
  if (!abandoned_) {
    publish(ring_.header().unseen, unseen);
  }
}

void Writer::beat(int64_t now_ns) {
  if (!abandoned_) {
    publish(ring_.header().heartbeat_ns, now_ns);
    publish(ring_.header().heartbeat_unix_ns, unixNowNs());
  }
}

void Writer::markBeatPeriod(int64_t period_ns) {
  if (!abandoned_) {
    publish(ring_.header().beat_period_ns, period_ns);
  }
}

void Writer::markSuspension(int64_t from_ns, int64_t to_ns) {
  if (!abandoned_) {
    publish(ring_.header().suspended_ns, ring_.header().suspended_ns + to_ns - from_ns);
    publish(ring_.header().resumed_ns, to_ns);
  }
}

void Writer::markExit(int32_t exit_code) {
  if (!abandoned_) {
    beat();
    publish(ring_.header().exit_code, exit_code);
    publish(ring_.header().state, ProcessState::kExited);
  }
}

void Writer::abandon() {
  abandoned_ = true;
  storage_->abandon();
}

}  // namespace commlens::record
