// Maps the memory that holds a record.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <system_error>

#include "record/handover.h"
#include "record/system.h"

namespace commlens::record {

/// The memory of one record, and its handover. The whole limit is mapped at once, so addresses
/// never move, but only what reserve() has granted may be touched. A forked child does not inherit
/// the mappings. Any thread may reserve, and one may populate.
class Storage {
 public:
  /// All three throw std::system_error.
  static std::unique_ptr<Storage> inMemory(size_t limit_bytes);
  /// In memory too, but with descriptors by which a keeper can map it.
  static std::unique_ptr<Storage> shared(size_t limit_bytes);
  /// Without a descriptor, each part is in anonymous pages.
  Storage(size_t limit_bytes, Descriptor record, Descriptor handover);

  /// Makes the first `bytes` safe to write. It refuses what the keeper's disk is known to.
  [[nodiscard]] std::error_code reserve(size_t bytes);
  /// Takes the page faults that writing to the first `to` bytes would, as far as they are reserved.
  void populate(size_t to);
  /// In a forked child, lets go of the parent's memory.
  void abandon();

  [[nodiscard]] std::byte* data() const { return record_.get(); }
  [[nodiscard]] Handover& handover() const { return *reinterpret_cast<Handover*>(handover_.get()); }
  [[nodiscard]] size_t limitBytes() const { return limit_bytes_; }
  [[nodiscard]] int recordFd() const { return record_fd_.get(); }
  [[nodiscard]] int handoverFd() const { return handover_fd_.get(); }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* data) const;
  };
  using Mapping = std::unique_ptr<std::byte, Unmap>;
  static Mapping map(int fd, size_t bytes);

  size_t limit_bytes_;
  Descriptor record_fd_;
  Descriptor handover_fd_;
  Mapping record_;
  Mapping handover_;
  std::atomic<size_t> reserved_bytes_ = 0;
  std::mutex reserving_;
  size_t populated_bytes_ = 0;
};

/// Makes bytes of a file safe to write through a mapping. Past the limit on the size of files it
/// returns an error, where the kernel would send SIGXFSZ.
[[nodiscard]] std::error_code allocate(int fd, size_t from, size_t to);

}  // namespace commlens::record
