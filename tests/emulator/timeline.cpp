#include "timeline.h"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "mailbox.h"
#include "record/clock.h"

namespace emulator {

using commlens::record::nowNs;

struct Command {
  Action action;
  Times times;
  int64_t earliest_ns = 0;
  int64_t released_ns = 0;
  int unplanned_dependencies = 0;
  std::vector<CommandPtr> dependents;
};

namespace {

constexpr int64_t kLongestSleepNs = 100'000'000;

class Timeline {
 public:
  CommandPtr plan(const std::vector<CommandPtr>& after, Action action) {
    const std::scoped_lock lock(mutex_);
    const int64_t now_ns = nowNs();
    auto command = std::make_shared<Command>(Command{
        .action = std::move(action), .times = {.queued_ns = now_ns}, .earliest_ns = now_ns});
    for (const CommandPtr& earlier : after) {
      if (earlier && earlier->times.end_ns) {
        command->earliest_ns = std::max(command->earliest_ns, earlier->times.end_ns.value_or(0));
      } else if (earlier) {
        earlier->dependents.push_back(command);
        ++command->unplanned_dependencies;
      }
    }
    if (command->unplanned_dependencies == 0) {
      advance({command});
    }
    return command;
  }

  void release(const CommandPtr& command, int64_t at_ns) {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(command->action.held, false)) {
      command->released_ns = at_ns != 0 ? at_ns : nowNs();
      if (command->times.start_ns) {
        advance({command});
      }
    }
  }

  Times timesOf(const CommandPtr& command) {
    const std::scoped_lock lock(mutex_);
    return command->times;
  }

  int64_t awaitPlan(const CommandPtr& command) {
    std::unique_lock lock(mutex_);
    planned_.wait(lock, [&] { return command->times.end_ns.has_value(); });
    return command->times.end_ns.value_or(0);
  }

  void catchUp(const CommandPtr& command) {
    std::unique_lock lock(mutex_);
    planned_.wait_for(lock, std::chrono::seconds(1),
                      [&] { return command->times.end_ns || (arrived_.empty() && !working_); });
  }

 private:
  /// Takes commands whose dependencies are planned, and plans all that needs no thread.
  void advance(std::vector<CommandPtr> ready) {
    while (!ready.empty()) {
      const CommandPtr command = std::move(ready.back());
      ready.pop_back();
      command->times.start_ns = command->times.start_ns.value_or(command->earliest_ns);
      if (command->action.held) {
        continue;
      }
      command->earliest_ns = std::max(command->earliest_ns, command->released_ns);
      if (command->action.effect || command->action.meet) {
        handOver(command);
      } else {
        end(*command, command->earliest_ns + command->action.duration_ns, ready);
      }
    }
  }

  void end(Command& command, int64_t end_ns, std::vector<CommandPtr>& ready) {
    command.times.end_ns = end_ns;
    for (const CommandPtr& later : std::exchange(command.dependents, {})) {
      later->earliest_ns = std::max(later->earliest_ns, end_ns);
      if (--later->unplanned_dependencies == 0) {
        ready.push_back(later);
      }
    }
    planned_.notify_all();
  }

  void handOver(const CommandPtr& command) {
    if (!std::exchange(has_thread_, true)) {
      std::thread([this] { run(); }).detach();
    }
    arrived_.push_back(command);
    work_.notify_one();
    if (std::exchange(at_the_door_, false)) {
      ringDoorbell();
    }
  }

  /// Gives the command's end, unless it has to wait.
  static std::optional<int64_t> carryOut(const Action& action, int64_t from_ns) {
    if (action.meet) {
      return action.meet(from_ns);
    }
    if (action.punctual && nowNs() < from_ns) {
      return std::nullopt;
    }
    action.effect();
    return action.punctual ? nowNs() : from_ns + action.duration_ns;
  }

  void run() {
    std::list<CommandPtr> running;
    std::unique_lock lock(mutex_);
    while (true) {
      work_.wait(lock, [&] { return !arrived_.empty() || !running.empty(); });
      running.splice(running.end(), arrived_);
      working_ = true;
      const uint32_t rings = doorbellRings();
      int64_t sleep_ns = kLongestSleepNs;
      running.remove_if([&](const CommandPtr& command) {
        lock.unlock();
        const std::optional<int64_t> end_ns = carryOut(command->action, command->earliest_ns);
        if (end_ns) {
          command->action.effect = nullptr;
          command->action.meet = nullptr;
        } else if (command->action.punctual) {
          sleep_ns = std::clamp(command->earliest_ns - nowNs(), int64_t{0}, sleep_ns);
        }
        lock.lock();
        if (end_ns) {
          std::vector<CommandPtr> ready;
          end(*command, *end_ns, ready);
          advance(std::move(ready));
        }
        return end_ns.has_value();
      });
      working_ = false;
      planned_.notify_all();
      if (arrived_.empty() && !running.empty()) {
        at_the_door_ = true;
        lock.unlock();
        awaitDoorbell(rings, sleep_ns);
        lock.lock();
        at_the_door_ = false;
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable planned_;
  std::condition_variable work_;
  std::list<CommandPtr> arrived_;
  bool has_thread_ = false;
  bool working_ = false;
  bool at_the_door_ = false;
};

Timeline& timeline() {
  static auto* only = new Timeline;  // its thread outlives main()
  return *only;
}

}  // namespace

CommandPtr plan(const std::vector<CommandPtr>& after, Action action) {
  return timeline().plan(after, std::move(action));
}

void release(const CommandPtr& command, int64_t at_ns) {
  timeline().release(command, at_ns);
}

Times timesOf(const CommandPtr& command) {
  return timeline().timesOf(command);
}

bool hasEnded(const CommandPtr& command) {
  return !command || timesOf(command).end_ns.value_or(INT64_MAX) <= nowNs();
}

void catchUp(const CommandPtr& command) {
  if (command) {
    timeline().catchUp(command);
  }
}

void awaitEnd(const CommandPtr& command) {
  if (command) {
    const int64_t end_ns = timeline().awaitPlan(command);
    std::this_thread::sleep_for(std::chrono::nanoseconds(end_ns - nowNs()));
  }
}

}  // namespace emulator
