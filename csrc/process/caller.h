// What the program that issues an op says about it: its stack, and the region it is in.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "record/definitions.h"
#include "record/stack.h"

namespace commlens {

/// A site or a region's name, packed once.
struct Label {
  explicit Label(std::string name) : text(std::move(name)), packed(record::packText(text)) {}

  std::string text;
  record::Shared packed;
};

inline const record::Shared* packedOf(const Label* label) {
  return label != nullptr ? &label->packed : nullptr;
}

/// What it points to is valid until this thread's next look-up.
struct Caller {
  const Label* site = nullptr;
  const record::Stack* stack = nullptr;
  const record::Exception* exception = nullptr;
  bool blocking_p2p = false;  // it came through dist.send or dist.recv, not isend or irecv
};

inline constexpr int64_t kNoBackward = -1;

/// Takes autograd's number for the backward pass that this thread is working on.
using CallerFinder = Caller (*)(int64_t backward);

/// Without a finder, as in a C++ program, events have no site.
void setCallerFinder(CallerFinder finder);
[[nodiscard]] Caller findCaller(int64_t backward = kNoBackward);

/// Names the ops that this thread issues from now on.
void setRegion(std::optional<std::string> name);
/// The region last set by any thread, for threads that work on another's behalf.
[[nodiscard]] std::shared_ptr<const Label> latestRegion();

}  // namespace commlens
