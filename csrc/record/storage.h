#pragma once

#include <atomic>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <mutex>
#include <system_error>

namespace commlens::record {

/// The memory of one record: a mapped file, or anonymous pages. The whole limit is mapped at once,
/// so addresses never move, but only what reserve() has granted may be touched. A forked child
/// does not inherit the mapping. Any thread may reserve and populate.
class Storage {
 public:
  /// Both throw std::system_error.
  static std::unique_ptr<Storage> inMemory(size_t limit_bytes);
  /// The file is hidden from readers until reveal().
  static std::unique_ptr<Storage> inFile(const std::filesystem::path& path, size_t limit_bytes);

  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  /// Makes the first `bytes` safe to write. Without this, a full disk would be a SIGBUS.
  [[nodiscard]] std::error_code reserve(size_t bytes);
  /// Takes the page faults that writing to these bytes would, as far as they are reserved.
  void populate(size_t from, size_t to) const;
  /// Gives the file its name, once it has a header. Throws std::system_error.
  void reveal();
  /// In a forked child, lets go of the parent's file.
  void abandon();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] size_t limitBytes() const { return limit_bytes_; }
  /// Empty for anonymous memory.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  explicit Storage(size_t limit_bytes) : limit_bytes_(limit_bytes) {}
  void map(int flags);

  size_t limit_bytes_;
  std::atomic<size_t> reserved_bytes_ = 0;
  std::mutex reserving_;  // where glibc emulates it, allocating writes zeros
  std::byte* data_ = nullptr;
  int fd_ = -1;
  std::filesystem::path path_;
  std::filesystem::path hidden_path_;
};

}  // namespace commlens::record
