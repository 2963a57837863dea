// Turns the interpreter's raw frames into stacks of functions and lines.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "python/frames.h"
#include "python/memory.h"
#include "record/definitions.h"
#include "record/stack.h"

namespace commlens::python {

/// A code object that has been read, with the lines that have been looked up in it.
struct KnownCode {
  Code code;
  uint32_t generation;
  std::shared_ptr<const record::Function> function;
  std::unordered_map<size_t, int> lines;  // by instruction; a table is decoded from its start
};

/// The line that one frame is at.
struct Line {
  std::shared_ptr<const KnownCode> in;
  int number;
  size_t position;  // its place among those that were read
};
using Lines = std::vector<Line>;  // the innermost first

/// A thread's stack as it was last seen. Most of its outer frames will be the same next time.
struct SeenStack {
  record::Stack stack;
  std::vector<std::pair<Position, size_t>> outer;  // the outermost first, with the depth so far
};

/// Gives frames their names and lines, and reads each code object once. Not thread-safe.
class StackReader {
 public:
  explicit StackReader(Memory::Access access) : memory_(access) {}
  explicit StackReader(Memory memory) : memory_(std::move(memory)) {}

  [[nodiscard]] Memory& memory() { return memory_; }

  /// The calling thread's.
  [[nodiscard]] Lines own();

  // These need Memory::Access::kPeek.
  [[nodiscard]] std::vector<Thread> threads() { return peekThreads(memory_); }
  /// What the thread with this state is handling, or by default the calling one.
  [[nodiscard]] std::optional<record::Exception> exception(const void* state = nullptr);
  /// Null if the stack changed under each of a few tries.
  [[nodiscard]] std::optional<Lines> peek(Thread thread);
  /// The same, at the cost of only the frames that have changed.
  [[nodiscard]] bool peekAgain(Thread thread, SeenStack& seen);
  /// As peekVariable(), in the frame of a line that peek() gave.
  [[nodiscard]] std::optional<std::string> variable(Thread thread, const Line& line,
                                                    std::string_view name) {
    return peekVariable(memory_, thread, line.position, name);
  }

 private:
  std::optional<Lines> linesOf(std::span<const Position> positions, uint64_t freed_before);
  std::shared_ptr<KnownCode> codeOf(const Position& position, uint64_t freed_before);

  Memory memory_;
  Positions positions_;
  std::unordered_map<const void*, std::shared_ptr<KnownCode>> codes_;
  size_t bytes_ = 0;
};

/// Adds `lines` inside the frames that the stack has.
void pushLines(record::Stack& stack, const Lines& lines);

}  // namespace commlens::python
