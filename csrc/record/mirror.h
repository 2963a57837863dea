#pragma once

#include <atomic>
#include <chrono>
#include <filesystem>
#include <functional>
#include <span>
#include <system_error>
#include <thread>

#include "record/writer.h"

namespace commlens::record {

/// Keeps a copy of a record fresh for readers on other hosts, from a thread of its own.
///
/// They see a mapped file only once it is flushed, and a thread that writes to a page under flush
/// waits for the server. So the record itself is left to the kernel, and only the copy is flushed.
class Mirror {
 public:
  static constexpr std::chrono::milliseconds kPeriod{2000};

  /// Whether `path` is on a file system that other hosts may have mounted.
  [[nodiscard]] static bool isShared(const std::filesystem::path& path);

  /// `on_error` is told, on the mirror's thread, why the copy was given up.
  Mirror(Writer& writer, std::function<void(std::error_code)> on_error,
         std::chrono::milliseconds period = kPeriod);
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror();

  /// Deletes the copy for good. Any thread may call it, also while the process exits.
  void remove();

 private:
  void refresh();
  void writeChanges();
  void write(std::span<const std::byte> bytes, size_t offset) const;
  void writeHeader() const;

  Writer& writer_;
  std::function<void(std::error_code)> on_error_;
  std::filesystem::path path_;
  std::filesystem::path hidden_path_;  // until it has a header
  std::atomic<bool> removed_ = false;
  int fd_ = -1;
  Header header_{};  // as the copy has it
  std::jthread thread_;
};

}  // namespace commlens::record
