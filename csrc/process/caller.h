// What the program that issues an op says about it: its line, and the region it is in.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "record/definitions.h"

namespace commlens {

/// A site or a region's name, packed once.
struct Label {
  explicit Label(std::string name) : text(std::move(name)), packed(record::packText(text)) {}

  std::string text;
  record::Shared packed;
};

struct Caller {
  const Label* site = nullptr;  // valid until this thread's next look-up
  bool blocking_p2p = false;    // it came through dist.send or dist.recv, not isend or irecv
};

using CallerFinder = Caller (*)();

/// Without a finder, as in a C++ program, events have no site.
void setCallerFinder(CallerFinder finder);
[[nodiscard]] Caller findCaller();

/// Names the ops that this thread issues from now on.
void setRegion(std::optional<std::string> name);
/// This thread's region, or null.
[[nodiscard]] const std::shared_ptr<const Label>& threadRegion();
/// The region last set by any thread, for threads that work on another's behalf.
[[nodiscard]] std::shared_ptr<const Label> latestRegion();

}  // namespace commlens
