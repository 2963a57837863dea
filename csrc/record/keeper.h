// Starts and controls the helper process that writes the record's file.
#pragma once

#include <atomic>
#include <chrono>
#include <filesystem>
#include <optional>
#include <system_error>

#include "record/storage.h"
#include "record/system.h"

namespace commlens::record {

/// The process that copies a record from memory into its file, as the job sees it. csrc/keeper/ is
/// the process itself. Any thread may call this.
///
/// A thread that writes to a mapped file waits whenever its file system does, and gets SIGBUS if
/// that is full or the file is cut short. Even a thread of our own would keep the job from exiting.
/// So the job never touches the file. The keeper outlives it, and saves the last events after a
/// SIGKILL too.
class Keeper {
 public:
  /// The most that the job waits for an answer, at its start and at its exit.
  static constexpr std::chrono::milliseconds kTimeout{1000};

  /// `flush` is whether other hosts read the file; by default, that goes by its file system.
  /// The record must have its Heartbeat. Throws std::system_error if the process can't be started.
  Keeper(const std::filesystem::path& program, const Storage& storage, std::filesystem::path path,
         std::optional<bool> flush);

  /// Has the file brought up to date.
  void catchUp();
  /// Has the last copy made, or the file deleted.
  void finish(bool keep_file = true);
  /// In a forked child, which must not make the keeper think that the parent lives.
  void abandon();

  /// Why the file is missing or out of date, if it is.
  [[nodiscard]] std::error_code trouble() const;
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  Handover& handover_;
  std::filesystem::path path_;
  std::atomic<int> lifeline_ = -1;  // a pipe, whose end tells the keeper of ours
};

}  // namespace commlens::record
