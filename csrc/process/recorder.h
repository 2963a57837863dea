// Owns the process's one record, and the threads and the keeper that serve it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "record/heartbeat.h"
#include "record/identity.h"
#include "record/keeper.h"
#include "record/writer.h"

namespace commlens {

/// Where and how a process keeps its record.
struct Settings {
  std::filesystem::path directory;  // empty keeps the record in memory
  size_t limit_bytes = size_t{64} << 20;
  std::filesystem::path keeper;  // the program
  std::optional<bool> flush;     // for other hosts; by default, on a shared file system
  void (*start_sampler)(record::Writer&) = nullptr;

  bool operator==(const Settings&) const = default;
};

/// The process's record and the switches around it. Any thread may call it. Nothing here is ever
/// destroyed, since a backend's threads may finish ops while the process exits.
class Recorder {
 public:
  static Recorder& get() {
    static auto* recorder = new Recorder;
    return *recorder;
  }

  /// Both take effect when the record is made. One that has no event yet is made anew for them.
  void configure(const Settings& settings);
  void setWorld(const record::World& world);

  [[nodiscard]] int64_t rank() const;

  [[nodiscard]] bool enabled() const { return enabled_.load(std::memory_order_relaxed); }
  void setEnabled(bool enabled);

  /// Adds to the header's `unseen`, also of a record that is made later.
  void noteUnseen(uint32_t bits);

  /// As Writer::markJoined(), also for a record that is made later.
  bool join(const record::JoinedWorld& world);

  /// Makes the record on the first call: in memory if the directory can't hold it.
  record::Writer& writer() {
    record::Writer* made = writer_;
    return made != nullptr ? *made : startRecord();
  }
  /// Null before the first op, or call that makes a group.
  [[nodiscard]] record::Writer* writerIfMade() const { return writer_; }
  /// What the record's file is called, or would be.
  [[nodiscard]] const std::string& fileName();
  /// Brings the file up to date, and returns it. Empty if the record has none.
  [[nodiscard]] std::filesystem::path updateFile() const;

  [[nodiscard]] uint64_t steps() const { return steps_.load(std::memory_order_relaxed); }
  void endStep();
  void markExit(int32_t exit_code) const;

 private:
  Recorder();
  record::Writer& startRecord();
  std::unique_ptr<record::Writer> makeWriter();
  void startKeeper(record::Writer& writer);
  void warnOfDirectory(std::error_code error) const;
  void discardIfUnused();
  void forgetParent();

  std::atomic<bool> enabled_ = true;
  std::atomic<uint64_t> steps_ = 0;
  std::atomic<record::Writer*> writer_ = nullptr;
  std::atomic<record::Keeper*> keeper_ = nullptr;
  record::Heartbeat* heartbeat_ = nullptr;
  record::Pause pause_ = record::Pause::kNever;
  uint32_t unseen_ = 0;
  Settings settings_;
  record::World world_;
  std::map<decltype(record::JoinedWorld::name), record::JoinedWorld> joined_;  // by name
  std::string file_name_;
};

}  // namespace commlens
