#include "record/sample_log.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <tuple>
#include <utility>

#include "record/packer.h"

namespace commlens::record {
namespace {

constexpr int64_t kNsPerMs = 1'000'000;
constexpr size_t kMaxNameBytes = 200;
// For a thread's name and a new run.
constexpr size_t kCellsBesideStack = 8;

int shareOf(int64_t part_ns, int64_t whole_ns) {
  const double share = static_cast<double>(part_ns) / static_cast<double>(whole_ns + 1);
  return static_cast<int>(std::lround(std::clamp(share, 0.0, 1.0) * SamplesBody::kWholeShare));
}

Shared packWait(const WaitNote& note) {
  std::string payload;
  Packer(payload).tuple(note.pid, static_cast<uint8_t>(note.blocked_on),
                        std::string_view(note.target).substr(0, kMaxTextBytes), note.awaited,
                        note.parent, note.name, note.state, note.threads, note.exit_status,
                        note.forked);
  return Shared(std::move(payload));
}

}  // namespace

void SampleLog::add(std::span<const Sample> samples, int64_t last_ns, int64_t now_ns) {
  const int64_t half_ns = (now_ns - last_ns) / 2;
  for (const Sample& sample : samples) {
    Run& run = runs_[sample.thread];
    if (sample.stack != nullptr) {  // else nothing more is known of its times
      extend(run, sample, half_ns);
    }
    if (run.stack != (sample.stack != nullptr ? sample.stack->hash() : 0)) {
      begin(run, sample, (last_ns + half_ns) / kNsPerMs);
    }
    extend(run, sample, half_ns);
    if (run.stack == 0) {
      close(run.cell);
      runs_.erase(sample.thread);
    }
  }
}

std::unique_lock<TurnLock> SampleLog::enter() {
  std::unique_lock lock(mutex_);
  for (const uint32_t index : written_) {
    ring_.noteChange(index);
  }
  written_.clear();
  return lock;
}

/// By half of what the sample tells.
void SampleLog::extend(Run& run, const Sample& sample, int64_t half_ns) {
  if (run.cell == kNoCell) {
    return;
  }
  run.length_ns += half_ns;
  run.cpu_ns += sample.cpu_ns / 2;
  run.wait_ns += sample.wait_ns / 2;
  const auto shares = static_cast<uint8_t>(shareOf(run.cpu_ns, run.length_ns) |
                                           (shareOf(run.wait_ns, run.length_ns) << 4));
  Cell& cell = ring_[run.cell];
  uint8_t& stored = cell.samples.shares[kCountBits.get(cell.stamp) - 1];
  if (stored != shares) {
    const auto lock = enter();
    publish(stored, shares);
    ring_.noteChange(run.cell);
  }
}

void SampleLog::begin(Run& run, const Sample& sample, int64_t start_ms) {
  const bool fits = sample.stack != nullptr && reserve(sample.stack->cells() + kCellsBesideStack);
  if (!fits && run.cell == kNoCell) {
    return;
  }
  const uint32_t stack = fits ? useStack(*this, *sample.stack) : kNoCell;
  const int64_t length_ms = start_ms - run.start_ms;
  uint32_t index = run.cell;
  uint64_t stamp = index != kNoCell ? ring_[index].stamp : 0;
  size_t count = kCountBits.get(stamp);
  if (index == kNoCell || count == SamplesBody::kRuns || length_ms > UINT8_MAX) {
    const uint32_t thread = fits ? useThread(sample) : ring_[index].samples.thread;
    ring_[thread].definition.users += fits ? 0 : 1;
    close(index);
    // The cell that was just closed can always be had, if no other can.
    std::ignore = reserve(1);
    index = spare_.back();
    spare_.pop_back();
    ring_[index].samples = {.thread = thread};
    stamp = markerStamp(MarkerKind::kSamples, start_ms);
    count = 0;
  }
  const auto lock = enter();
  if (count > 0) {
    ring_[index].samples.lengths_ms[count - 1] = static_cast<uint8_t>(length_ms);
  }
  ring_[index].samples.stacks[count] = stack;
  publish(ring_[index].stamp, kCountBits.with(stamp, count + 1));
  ring_.noteChange(index);
  run = {.cell = index, .stack = fits ? sample.stack->hash() : 0, .start_ms = start_ms};
}

uint32_t SampleLog::useThread(const Sample& sample) {
  std::string payload;
  Packer(payload).tuple(sample.name.substr(0, kMaxNameBytes), sample.thread);
  return use(Shared(std::move(payload)));
}

void SampleLog::setWaits(std::span<const WaitNote> notes, int64_t now_ns) {
  for (const uint32_t definition : std::exchange(replaced_, {})) {
    release(definition);
  }
  std::unordered_map<int32_t, uint32_t> earlier = std::exchange(waits_, {});
  size_t room = [&] {
    const auto lock = enter();
    return ring_.mostLent() / 4;
  }();
  for (const WaitNote& note : notes) {
    const Shared packed = packWait(note);
    const size_t own_cells = 1 + Ring::cellsFor(packed.payload.size());
    const bool with_stack = own_cells + note.stack.cells() <= room;
    const size_t cells = own_cells + (with_stack ? note.stack.cells() : 0);
    if (cells > room || waits_.contains(note.thread) || !reserve(cells)) {
      continue;
    }
    room -= cells;
    uint32_t& index = waits_[note.thread];
    if (const auto kept = earlier.extract(note.thread)) {
      index = kept.mapped();
    } else {
      index = spare_.back();
      spare_.pop_back();
      ring_[index].wait = {.note = kNoCell, .stack = kNoCell};
    }
    const uint32_t definition = use(packed);
    const uint32_t stack = with_stack ? useStack(*this, note.stack) : kNoCell;
    const auto lock = enter();
    writeWait(index, definition, stack, now_ns);
    publish(ring_[index].stamp, markerStamp(MarkerKind::kWait, note.thread));
  }
  for (const auto& [thread, index] : earlier) {
    const auto lock = enter();
    retract(ring_[index], makeStamp(Kind::kClaimed, 0));
    writeWait(index, kNoCell, kNoCell, now_ns);
    spare_.push_back(index);
  }
}

/// The cell takes over a use of both definitions.
void SampleLog::writeWait(uint32_t index, uint32_t note, uint32_t stack, int64_t now_ns) {
  WaitBody& body = ring_[index].wait;
  replaced_.insert(replaced_.end(), {body.note, body.stack});
  if (body.note != note || body.stack != stack) {
    publish(body.since_ns, now_ns);
    publish(body.note, note);
    publish(body.stack, stack);
  }
  publish(body.seen_ns, now_ns);
  ring_.noteChange(index);
}

uint32_t SampleLog::use(const Shared& shared) {
  const uint32_t found = find(shared.hash);
  return found != kNoCell ? found : add(shared.hash, shared.payload, Ring::kUsesNothing);
}

void SampleLog::release(uint32_t definition) {
  const size_t had = spare_.size();
  ring_.release(definition, &spare_);
  for (const uint32_t freed : std::span(spare_).subspan(had)) {
    if (const auto known = hash_of_.extract(freed)) {
      cell_of_.erase(known.mapped());
    }
  }
}

uint32_t SampleLog::find(uint64_t hash) {
  const auto found = cell_of_.find(hash);
  if (found == cell_of_.end()) {
    return kNoCell;
  }
  ++ring_[found->second].definition.users;
  return found->second;
}

uint32_t SampleLog::add(uint64_t hash, std::string_view payload, const Ring::Uses& uses) {
  const std::span taken = std::span(spare_).last(Ring::cellsFor(payload.size()));
  written_.insert(written_.end(), taken.begin(), taken.end());
  const uint32_t cell = ring_.define(payload, uses, &spare_);
  hash_of_[cell] = hash;
  return cell_of_[hash] = cell;
}

bool SampleLog::reserve(size_t cells) {
  while (spare_.size() < cells) {
    if (!borrow()) {
      if (closed_.empty()) {
        return false;
      }
      dropOldest();
    }
  }
  return true;
}

bool SampleLog::borrow() {
  const auto lock = enter();
  return ring_.lend(spare_);
}

void SampleLog::close(uint32_t index) {
  if (index != kNoCell) {
    closed_.push_back(index);
  }
}

void SampleLog::dropOldest() {
  const uint32_t index = closed_.front();
  closed_.pop_front();
  Cell& cell = ring_[index];
  const size_t count = kCountBits.get(cell.stamp);
  {
    const auto lock = enter();
    retract(cell, makeStamp(Kind::kClaimed, 0));
    ring_.noteChange(index);
  }
  release(cell.samples.thread);
  for (const uint32_t stack : std::span(cell.samples.stacks).first(count)) {
    release(stack);
  }
  spare_.push_back(index);
}

}  // namespace commlens::record
