// A Python call stack, and how a record holds it: as a tree of frames, in which stacks that begin
// alike share their outer frames.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "record/definitions.h"
#include "record/ring.h"

namespace commlens::record {

/// A Python function's file and name, packed once.
struct Function {
  /// `library_at` is where in `path` the name of an installed package begins, if it is in one.
  Function(std::string_view path, std::optional<size_t> library_at, std::string_view name);

  Shared file;
  Shared name;
  uint64_t hash;
  std::string path;  // these two are not packed
  std::string qualified_name;
  bool in_library;
};

/// A call stack, with a hash for each depth, by which the record finds frames that it already has.
class Stack {
 public:
  struct Frame {
    std::shared_ptr<const Function> function;
    int line;
    uint64_t hash;  // of this frame and those outside it
    size_t cells;   // likewise
  };

  /// Adds a frame inside the others.
  void push(std::shared_ptr<const Function> function, int line);

  /// Keeps that many of the outermost frames.
  void cut(size_t frames) { frames_.resize(std::min(frames, frames_.size())); }

  /// The outermost first.
  [[nodiscard]] const std::vector<Frame>& frames() const { return frames_; }
  /// 0 if there are no frames.
  [[nodiscard]] uint64_t hash() const { return frames_.empty() ? 0 : frames_.back().hash; }
  /// The most that its definitions can take.
  [[nodiscard]] size_t cells() const { return frames_.empty() ? 0 : frames_.back().cells; }

 private:
  std::vector<Frame> frames_;
};

[[nodiscard]] Shared packLine(int line);

/// The definition of a stack's innermost frame, with one more user. `store.find(hash)` gives such
/// a definition or kNoCell, and `store.add(hash, payload, uses)` makes one.
template <typename Store>
uint32_t useStack(Store& store, const Stack& stack) {
  const auto use_function = [&](const Function& function) {
    if (const uint32_t found = store.find(function.hash); found != kNoCell) {
      return found;
    }
    uint32_t file = store.find(function.file.hash);
    if (file == kNoCell) {
      file = store.add(function.file.hash, function.file.payload, Ring::kUsesNothing);
    }
    return store.add(function.hash, function.name.payload, {file, kNoCell, kNoCell});
  };
  const std::vector<Stack::Frame>& frames = stack.frames();
  size_t known = frames.size();
  uint32_t outer = kNoCell;
  for (; known > 0; --known) {
    outer = store.find(frames[known - 1].hash);
    if (outer != kNoCell) {
      break;
    }
  }
  for (const Stack::Frame& frame : std::span(frames).subspan(known)) {
    const uint32_t function = use_function(*frame.function);
    outer = store.add(frame.hash, packLine(frame.line).payload, {outer, function, kNoCell});
  }
  return outer;
}

}  // namespace commlens::record
