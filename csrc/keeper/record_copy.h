// The keeper's main job: copying a record from shared memory to its file.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "record/storage.h"
#include "record/system.h"

namespace commlens::record {

/// The file of a record that another process writes in memory. For one thread. Every method may
/// wait for the file system for as long as that takes, and throws std::system_error.
class RecordCopy {
 public:
  /// Makes the file, with all that the record has so far. `flush` is as for Keeper.
  RecordCopy(const Storage& record, std::filesystem::path path, std::optional<bool> flush);

  /// How often it is worth updating.
  [[nodiscard]] std::chrono::milliseconds period() const;
  /// Sets disk space aside before the record needs it, so that the writer hears of a full disk in
  /// time to stop growing.
  void reserveAhead();
  /// Brings the file to the state that the record had at one instant. `keeping` is kLive or kFinal.
  void update(Keeping keeping);

 private:
  [[nodiscard]] std::error_code growTo(size_t bytes);
  [[nodiscard]] bool isTruncated() const;
  [[nodiscard]] Header takeChanges();
  void writeChanges(Keeping keeping);
  void write(std::span<const std::byte> bytes, size_t offset) const;
  void writeHeader(Keeping keeping);

  const Storage& record_;
  Handover& handover_;
  std::filesystem::path path_;
  int64_t began_ns_;
  Descriptor file_;
  bool flush_ = false;
  bool was_cut_ = false;  // and has been grown since
  size_t file_bytes_ = 0;
  uint64_t round_ = 0;
  Header header_{};                             // as the file has it
  uint64_t taken_turn_ = 0;                     // changes from this one on are still to be taken
  std::map<size_t, std::vector<Cell>> blocks_;  // taken, and not yet written; by their first cell
};

}  // namespace commlens::record
