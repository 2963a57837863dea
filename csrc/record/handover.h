// The shared memory through which a rank and its keeper process coordinate.
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "record/layout.h"

namespace commlens::record {

/// What a record's writer and its keeper tell each other, in memory that both have mapped. Neither
/// ever waits for the other here. A turn number for each block of cells follows it.
struct Handover {
  static constexpr uint32_t kBlockCells = 256;
  /// The keeper's descriptors. Readers on its host open the first through /proc.
  static constexpr int kRecordFd = 3;
  static constexpr int kOwnFd = 4;
  static constexpr int kStatFd = 5;  // the writer's /proc/self/stat
  static constexpr int kLastFd = kStatFd;

  /// Counts the writer's entries and exits, so it is odd while cells are changing.
  alignas(64) std::atomic<uint64_t> turn;
  /// A robust mutex that the heartbeat's thread holds. The kernel releases it as soon as the
  /// process begins to die: before its memory is freed, and before a peer or launcher can notice.
  pthread_mutex_t alive;

  alignas(64) std::atomic<uint64_t> asked;  // for a copy at once; the keeper answers with the same
  std::atomic<uint64_t> answered;
  std::atomic<uint64_t> granted_bytes;  // that the disk has set aside
  std::atomic<int> refusal;             // why it gives no more, as an errno
  std::atomic<int> error;               // why there is no file, or it has fallen behind
  std::atomic<bool> unwanted;           // the file is to be deleted
  std::atomic<bool> done;
  sem_t wake;  // on which the keeper sleeps until its next copy

  /// For whatever can't wait until then. It never blocks.
  void wakeKeeper() { sem_post(&wake); }

  [[nodiscard]] static size_t blocksIn(size_t record_bytes) {
    return (record_bytes / kCellBytes / kBlockCells) + 1;
  }
  [[nodiscard]] static size_t bytesFor(size_t record_bytes) {
    return sizeof(Handover) + (blocksIn(record_bytes) * sizeof(uint64_t));
  }
  /// By block, the turn in which it last changed.
  [[nodiscard]] std::atomic<uint64_t>* changedIn() {
    return reinterpret_cast<std::atomic<uint64_t>*>(this + 1);
  }
};

}  // namespace commlens::record
