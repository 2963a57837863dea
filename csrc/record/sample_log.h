// Stores the stack sampler's samples in the record.
#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "record/ring.h"
#include "record/stack.h"
#include "record/turn_lock.h"
#include "record/wait_note.h"

namespace commlens::record {

/// Where a thread was found, and what it has had of a CPU since the last look.
struct Sample {
  int32_t thread = 0;  // the kernel's id
  std::string_view name;
  const Stack* stack = nullptr;  // null if the thread has no frames, or has ended
  int64_t cpu_ns = 0;
  int64_t wait_ns = 0;
};

/// Keeps samples, and the definitions of their stacks, in cells that the ring lends it. When it
/// gets no more, it reuses those of its oldest samples, and so never pushes events out.
///
/// It is for one thread, which does not hold the writer's lock. Nothing refers to a new definition
/// until a sample does, so stacks are interned without that lock, and no op waits for them.
class SampleLog {
 public:
  SampleLog(Ring& ring, TurnLock& mutex) : ring_(ring), mutex_(mutex) {}

  /// A stack that has changed is taken to have done so halfway since the last look.
  void add(std::span<const Sample> samples, int64_t last_ns, int64_t now_ns);

  /// Replaces the notes of the last call. Together they get a quarter of the samples' cells at
  /// most, which go to the first of them.
  void setWaits(std::span<const WaitNote> notes, int64_t now_ns);

  // For useStack().
  uint32_t find(uint64_t hash);
  uint32_t add(uint64_t hash, std::string_view payload, const Ring::Uses& uses);

 private:
  /// A thread's newest run, which lasts until another begins.
  struct Run {
    uint32_t cell = kNoCell;
    uint64_t stack = 0;  // its hash
    int64_t start_ms = 0;
    int64_t length_ns = 0;
    int64_t cpu_ns = 0;
    int64_t wait_ns = 0;
  };

  /// Takes the writer's lock, and has the keeper copy the definitions that were written without it.
  [[nodiscard]] std::unique_lock<TurnLock> enter();
  void extend(Run& run, const Sample& sample, int64_t half_ns);
  void begin(Run& run, const Sample& sample, int64_t start_ms);
  uint32_t useThread(const Sample& sample);
  [[nodiscard]] bool reserve(size_t cells);
  [[nodiscard]] bool borrow();
  void close(uint32_t index);
  void dropOldest();
  void writeWait(uint32_t index, uint32_t note, uint32_t stack, int64_t now_ns);
  uint32_t use(const Shared& shared);
  void release(uint32_t definition);

  Ring& ring_;
  TurnLock& mutex_;
  Ring::Spare spare_;
  std::vector<uint32_t> written_;  // since the lock was last held
  std::deque<uint32_t> closed_;    // the oldest first
  std::unordered_map<int32_t, Run> runs_;
  std::unordered_map<int32_t, uint32_t> waits_;  // their cells, by thread
  std::vector<uint32_t> replaced_;               // definitions that a reader may still be copying
  std::unordered_map<uint64_t, uint32_t> cell_of_;  // the definitions, both ways
  std::unordered_map<uint32_t, uint64_t> hash_of_;
};

}  // namespace commlens::record
