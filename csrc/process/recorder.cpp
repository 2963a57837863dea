#include "process/recorder.h"

#include <cstdlib>
#include <system_error>
#include <utility>

#include "process/fault.h"
#include "process/fork.h"
#include "record/clock.h"

namespace commlens {

Recorder::Recorder() {
  pthread_atfork(nullptr, nullptr, [] { get().forgetParent(); });
  on_exit([](int status, void*) { get().markExit(status & 0xff); }, nullptr);
}

void Recorder::forgetParent() {
  if (record::Writer* parents = writer_.exchange(nullptr)) {
    parents->abandon();
  }
  if (record::Keeper* parents = keeper_.exchange(nullptr)) {
    parents->abandon();
  }
  heartbeat_ = nullptr;
  steps_ = 0;
  joined_.clear();
}

void Recorder::configure(const Settings& settings) {
  const std::scoped_lock lock(forkSafeMutex<Recorder>());
  if (std::exchange(settings_, settings) != settings) {
    discardIfUnused();
  }
}

void Recorder::setWorld(const record::World& world) {
  const std::scoped_lock lock(forkSafeMutex<Recorder>());
  if (std::exchange(world_, world) != world) {
    discardIfUnused();
  }
}

/// As after a failed init_process_group that is tried again on another port. Other threads may
/// still be writing, so its memory stays.
void Recorder::discardIfUnused() {
  record::Writer* writer = writer_;
  if (writer == nullptr || writer->events() > 0) {
    return;
  }
  writer_ = nullptr;
  if (record::Keeper* keeper = keeper_.exchange(nullptr)) {
    keeper->finish(/*keep_file=*/false);
  }
  delete std::exchange(heartbeat_, nullptr);
  writer->markExit(0);
  writer->abandon();
}

void Recorder::setEnabled(bool enabled) {
  const std::scoped_lock lock(forkSafeMutex<Recorder>());
  if (enabled_.exchange(enabled) != enabled) {
    pause_ = enabled ? record::Pause::kEarlier : record::Pause::kNow;
    if (record::Writer* writer = writer_) {
      writer->markPause(pause_);
    }
  }
}

void Recorder::noteUnseen(uint32_t bits) {
  const std::scoped_lock lock(forkSafeMutex<Recorder>());
  unseen_ |= bits;
  if (record::Writer* writer = writer_) {
    writer->markUnseen(unseen_);
  }
}

bool Recorder::join(const record::JoinedWorld& world) {
  record::Writer& made = writer();
  const std::scoped_lock lock(forkSafeMutex<Recorder>());
  if (!made.markJoined(world)) {
    return false;
  }
  joined_[world.name] = world;
  return true;
}

int64_t Recorder::rank() const {
  const std::scoped_lock lock(forkSafeMutex<Recorder>());
  return world_.rank;
}

record::Writer& Recorder::startRecord() {
  const std::scoped_lock lock(forkSafeMutex<Recorder>());
  if (writer_ == nullptr) {
    record::Writer& writer = *makeWriter().release();
    writer.markSteps(steps(), std::nullopt);
    writer.markPause(pause_);
    writer.markUnseen(unseen_);
    for (const auto& [name, world] : joined_) {
      writer.markJoined(world);
    }
    writer_ = &writer;
    if (writer.storage().recordFd() >= 0) {
      startKeeper(writer);
    }
    if (settings_.start_sampler != nullptr) {
      settings_.start_sampler(writer);
    }
  }
  return *writer_;
}

// NOLINTBEGIN(clang-analyzer-cplusplus.NewDeleteLeaks): they run until the end
void Recorder::startKeeper(record::Writer& writer) {
  try {
    heartbeat_ = new record::Heartbeat(writer, [this] {
      const record::Keeper* keeper = keeper_;
      if (const auto error = keeper != nullptr ? keeper->trouble() : std::error_code()) {
        warnOnce(keeper->path().string() + " is not up to date", error.message());
      }
    });
    auto* keeper = new record::Keeper(settings_.keeper, writer.storage(),
                                      settings_.directory / file_name_, settings_.flush);
    keeper->catchUp();
    if (!writer.storage().handover().done) {
      keeper_ = keeper;
      return;
    }
    warnOfDirectory(keeper->trouble());
    keeper->finish();
  } catch (const std::system_error& error) {
    warnOnce("can't start " + settings_.keeper.string() + ", so the record is in memory",
             error.code().message());
  }
  delete std::exchange(heartbeat_, nullptr);
}
// NOLINTEND(clang-analyzer-cplusplus.NewDeleteLeaks)

std::unique_ptr<record::Writer> Recorder::makeWriter() {
  const record::Identity identity = record::identifyThisProcess(world_);
  file_name_ = identity.file_name;
  const auto path = settings_.directory / file_name_;
  const auto on_full = [path](std::error_code error) {
    warnOnce(path.string() + " can't grow, so it keeps fewer events", error.message());
  };
  if (!settings_.directory.empty()) {
    try {
      return std::make_unique<record::Writer>(record::Storage::shared(settings_.limit_bytes),
                                              identity.packed, on_full);
    } catch (const std::system_error& error) {
      warnOfDirectory(error.code());
    }
  }
  return std::make_unique<record::Writer>(record::Storage::inMemory(settings_.limit_bytes),
                                          identity.packed, on_full);
}

void Recorder::warnOfDirectory(std::error_code error) const {
  warnOnce("can't write to " + settings_.directory.string() + ", so the record is in memory",
           error.message());
}

std::filesystem::path Recorder::updateFile() const {
  record::Keeper* keeper = keeper_;
  if (keeper == nullptr) {
    return {};
  }
  keeper->catchUp();
  return keeper->path();
}

const std::string& Recorder::fileName() {
  writer();
  return file_name_;
}

void Recorder::endStep() {
  const uint64_t steps = ++steps_;
  if (record::Writer* writer = writer_) {
    writer->markSteps(steps, enabled() ? std::optional(record::nowNs()) : std::nullopt);
  }
}

void Recorder::markExit(int32_t exit_code) const {
  if (record::Writer* writer = writer_) {
    writer->markExit(exit_code);
  }
  if (record::Keeper* keeper = keeper_) {
    keeper->finish();
  }
}

}  // namespace commlens
