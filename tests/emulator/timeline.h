// When each command on the GPU starts and ends, and the thread that carries commands out.
//
// Times are planned, on the host's monotonic clock, as soon as all that a command depends on has
// been planned. They are exact however busy the machine is. A command changes memory at that point
// too, and the host sees it finished once its planned end has passed.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#pragma GCC visibility push(default)
namespace emulator {

struct Command;
using CommandPtr = std::shared_ptr<Command>;

/// What a command does. One without any of this only joins those that it depends on.
struct Action {
  int64_t duration_ns = 0;
  bool held = false;  // it is stuck from its start until release()
  std::function<void()> effect;
  bool punctual = false;  // the effect is a host function, which runs and ends in real time
  /// For an op between ranks. It is asked again and again, with the start, until it gives the end.
  std::function<std::optional<int64_t>(int64_t)> meet;
};

/// Null commands in `after` are passed over.
CommandPtr plan(const std::vector<CommandPtr>& after, Action action = {});
/// Lets a held command go on, now or as of `at_ns`.
void release(const CommandPtr& command, int64_t at_ns = 0);

struct Times {
  int64_t queued_ns = 0;
  std::optional<int64_t> start_ns;  // these two may lie ahead
  std::optional<int64_t> end_ns;
};
Times timesOf(const CommandPtr& command);
/// True for null.
bool hasEnded(const CommandPtr& command);
/// Lets the thread plan all that it can, so that an end which has passed is not taken for one
/// ahead.
void catchUp(const CommandPtr& command);
void awaitEnd(const CommandPtr& command);

}  // namespace emulator
#pragma GCC visibility pop
