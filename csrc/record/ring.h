// The ring buffer that keeps a record at a fixed size.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <system_error>
#include <vector>

#include "record/layout.h"
#include "record/storage.h"

namespace commlens::record {

/// Hands out the cells of a record, oldest first once it is full. Nothing ever moves: the cursor
/// steps over followed events and over definitions, which go when their last user does. So events
/// and definitions share the space in whatever proportion the job needs. Not thread-safe.
class Ring {
 public:
  using Uses = std::array<uint32_t, 3>;
  using Spare = std::vector<uint32_t>;
  static constexpr Uses kUsesNothing = {kNoCell, kNoCell, kNoCell};
  static constexpr size_t kMinBytes = size_t{64} << 10;

  /// Throws std::system_error if the first kMinBytes can't be had. If more can't be had later,
  /// `on_full` is told, once, and the ring keeps the size it has.
  Ring(Storage& storage, std::function<void(std::error_code)> on_full);

  [[nodiscard]] Header& header() const { return *header_; }
  [[nodiscard]] Cell& operator[](uint32_t index) const { return cells_[index]; }

  /// A cell that is the caller's until it publishes another stamp there.
  [[nodiscard]] uint32_t claim();

  /// Whether a payload may be defined: at most an eighth of the ring, grown for it if need be, so
  /// that the definitions of one event always fit together.
  [[nodiscard]] bool makeRoom(size_t payload_bytes);
  /// Writes a definition with one user. It takes over the caller's use of each of `uses`.
  /// With `spare`, these two take lent cells from its end and put them back. They may then run
  /// beside the other calls, and it is up to the caller to note the change.
  [[nodiscard]] uint32_t define(std::string_view payload, const Uses& uses, Spare* spare = nullptr);
  void release(uint32_t definition, Spare* spare = nullptr);
  [[nodiscard]] static size_t cellsFor(size_t payload_bytes);

  /// Takes a cell out of the ring for good, and adds it to `spare`. False once an eighth of the
  /// ring's limit has been lent, or if too little would be left.
  [[nodiscard]] bool lend(Spare& spare);
  [[nodiscard]] uint32_t mostLent() const;

  /// Allocates and maps the cells that will be claimed next, so that no claim waits for that. One
  /// thread may call it at intervals, beside the thread that calls the rest.
  void prepare();

  /// For a cell that is rewritten without being claimed.
  void noteChange(uint32_t index) {
    handover_.changedIn()[index / Handover::kBlockCells].store(
        handover_.turn.load(std::memory_order_relaxed), std::memory_order_relaxed);
  }

 private:
  void advance();
  bool grow();
  void evict(Cell& cell);

  Storage& storage_;
  Handover& handover_;
  std::function<void(std::error_code)> on_full_;
  Header* header_;
  Cell* cells_;
  uint32_t limit_;  // all in cells
  uint32_t size_;
  std::atomic<uint32_t> cursor_ = 0;
  std::optional<uint32_t> prepared_at_;
  uint32_t skipped_ = 0;  // in this lap
  std::atomic<uint32_t> laps_ = 0;
  uint32_t lent_ = 0;
  bool crowded_ = false;
};

}  // namespace commlens::record
