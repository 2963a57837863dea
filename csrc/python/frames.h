// Reads CPython's threads, frames and code without the GIL, which can take milliseconds to get,
// and for ever in a job that hangs. On an interpreter whose layout we don't know there are none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "python/memory.h"

namespace commlens::python {

/// Of a deeper stack, the innermost frames are read.
inline constexpr size_t kMostFrames = 256;

[[nodiscard]] bool isKnownInterpreter();
/// To be called once, with the GIL, before anything below.
void attachToInterpreter();

/// Where a frame is. Addresses are only followed through a Memory.
struct Position {
  const void* code;
  uintptr_t instruction;
  /// Another code object may take a freed one's address, but then this has changed.
  uint32_t generation;

  bool operator==(const Position&) const = default;
};
using Positions = std::vector<Position>;  // the innermost first

/// Reading the calling thread's frames is safe: only it changes them, and they keep their code
/// alive. The hash tells its positions from any others, and touches nothing but the frames.
[[nodiscard]] uint64_t hashOwnPositions();
[[nodiscard]] Positions ownPositions();

/// The exception that a thread is handling, in an `except`, a `finally` or an `__exit__`.
struct HandledException {
  std::string type;
  Positions positions;  // of its traceback
};
[[nodiscard]] bool handlesException();
/// That of the thread with this state, or with null of the calling one. Other threads may be
/// changing it, so it needs Memory::Access::kPeek.
[[nodiscard]] std::optional<HandledException> peekException(Memory& memory, const void* state);

/// One of the interpreter's threads.
struct Thread {
  const void* state;
  int32_t id;  // the kernel's
};

/// The main one comes first. In a fork that is the one which forked.
[[nodiscard]] std::vector<Thread> peekThreads(Memory& memory);
/// The thread goes on meanwhile, so they may be nonsense. False where that already shows.
[[nodiscard]] bool peekPositions(Memory& memory, Thread thread, Positions& positions);
/// A local variable of the frame at that place among the thread's positions, if it is a str, or a
/// list or tuple of them, whose first few are then joined with commas.
[[nodiscard]] std::optional<std::string> peekVariable(Memory& memory, Thread thread, size_t place,
                                                      std::string_view name);

/// A copy of what we need from a code object, which may be freed at any time.
struct Code {
  std::string file;  // all three in UTF-8
  std::string name;
  std::string qualified_name;  // with its class, which Python 3.10 doesn't know
  std::string line_table;
  int first_line = 0;
  uintptr_t first_instruction = 0;
  size_t instructions = 0;
  size_t set_up_instructions = 0;  // a frame that is still in these doesn't count

  /// Null if the position is not in this code.
  [[nodiscard]] std::optional<size_t> indexOf(const Position& position) const;
  [[nodiscard]] int lineOf(size_t index) const;
};

/// Null if what is there is not a code object.
[[nodiscard]] std::optional<Code> readCode(Memory& memory, const void* address);
/// While this stays the same, no code object has been freed.
[[nodiscard]] uint64_t codesFreed();

}  // namespace commlens::python
