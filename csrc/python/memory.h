// Reads memory that another thread may free meanwhile, without crashing.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "record/system.h"

namespace commlens::python {

/// Reads the interpreter's memory. Not thread-safe.
class Memory {
 public:
  enum class Access : uint8_t {
    kDirect,  // for what the calling thread keeps alive
    kPeek,    // through the kernel, which fails where a load would fault
  };

  explicit Memory(Access access);
  /// Peeks at a process that was forked from this one. Null if the system forbids that.
  [[nodiscard]] static std::optional<Memory> ofFork(int32_t pid);

  /// Says whether the kernel lets this process peek. It must come before the first peek, from one
  /// thread at a time.
  [[nodiscard]] static bool allowPeeking();

  [[nodiscard]] bool peeks() const { return pages_ != nullptr; }
  [[nodiscard]] bool read(const void* address, void* out, size_t bytes);
  /// A page is fetched once for all reads until this is called.
  void refresh() { fetched_ = 0; }

 private:
  static constexpr size_t kPageBytes = 4096;
  static constexpr size_t kPages = 8;
  using Page = std::array<std::byte, kPageBytes>;

  const Page* fetch(uintptr_t address);

  std::unique_ptr<std::array<Page, kPages>> pages_;  // null for direct access
  std::array<uintptr_t, kPages> addresses_{};
  size_t fetched_ = 0;
  record::Descriptor fork_;  // none for this process
};

}  // namespace commlens::python
