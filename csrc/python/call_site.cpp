#include "python/call_site.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>

#include "process/threads.h"
#include "python/libraries.h"
#include "python/sampler.h"
#include "python/stack_reader.h"
#include "record/clock.h"
#include "record/fingerprint.h"

namespace commlens::python {
namespace {

struct KnownCaller {
  std::optional<Label> site;
  record::Stack stack;
  bool blocking_p2p = false;
  bool works_for_another = false;
};

/// Finds the Python thread that waits while torch's own run its backward pass.
class BackwardCaller {
 public:
  const record::Stack& find(int64_t backward) {
    // A future's callback is in no backward pass that we could tell from the next.
    constexpr int64_t kFreshNs = 10'000'000;
    const int64_t key = backward != kNoBackward ? backward : -record::nowNs() / kFreshNs;
    if (key != key_) {
      key_ = key;
      stack_ = {};
      if (isSampling()) {
        search();
      }
    }
    return stack_;
  }

 private:
  void search() {
    StackReader& reader = reader_ ? *reader_ : reader_.emplace(Memory::Access::kPeek);
    for (const Thread thread : reader.threads()) {
      const Lines lines = thread.id != gettid() ? reader.peek(thread).value_or(Lines{}) : Lines{};
      const auto call = std::ranges::find_if(
          lines, [](const Line& line) { return line.in->code.name == "_engine_run_backward"; });
      if (call != lines.end()) {
        pushLines(stack_, Lines(call, lines.end()));
        return;
      }
    }
  }

  std::optional<StackReader> reader_;
  std::optional<int64_t> key_;
  record::Stack stack_;
};

/// A thread's callers so far, by the hash of its frames.
class Callers {
 public:
  const KnownCaller& find(int64_t backward) {
    const uint64_t hash = hashOwnPositions();
    const KnownCaller& own = find(hash, nullptr);
    return own.works_for_another ? withOuterFrames(hash, backward) : own;
  }

 private:
  static constexpr size_t kBudgetFrames = size_t{1} << 15;

  struct Recent {
    uint64_t key;
    const KnownCaller* caller;
  };

  const KnownCaller& find(uint64_t key, const record::Stack* outer) {
    const Recent& recent = recent_[key % recent_.size()];
    return recent.caller != nullptr && recent.key == key ? *recent.caller : lookUp(key, outer);
  }

  [[gnu::noinline]] const KnownCaller& lookUp(uint64_t key, const record::Stack* outer) {
    const auto found = known_.find(key);
    const KnownCaller& caller = found != known_.end() ? found->second : add(key, outer);
    recent_[key % recent_.size()] = {.key = key, .caller = &caller};
    return caller;
  }

  [[gnu::noinline]] const KnownCaller& withOuterFrames(uint64_t hash, int64_t backward) {
    const record::Stack* starter = thisThread().starter.get();
    const record::Stack& outer = starter != nullptr ? *starter : backward_.find(backward);
    return find(record::Fingerprint::of({hash, outer.hash()}), &outer);
  }

  const KnownCaller& add(uint64_t key, const record::Stack* outer) {
    const Lines lines = reader_.own();
    KnownCaller caller;
    for (const auto& [in, number, position] : lines) {
      if (isC10d(in->code.file)) {
        caller.blocking_p2p |= in->code.name == "send" || in->code.name == "recv";
      } else if (!isPlumbing(in->code.file)) {
        caller.site.emplace(in->code.file + ":" + std::to_string(number));
        break;
      }
    }
    if (outer != nullptr) {
      // Threads can start each other for ever.
      const std::span frames(outer->frames());
      for (const auto& frame : frames.last(std::min(frames.size(), kMostFrames - lines.size()))) {
        caller.stack.push(frame.function, frame.line);
      }
    } else if (gettid() != getpid()) {
      caller.works_for_another = std::ranges::all_of(
          lines, [](const Line& line) { return libraryAt(line.in->code.file).has_value(); });
    }
    pushLines(caller.stack, lines);

    if (frames_ > kBudgetFrames) {
      known_.clear();
      recent_ = {};
      frames_ = 0;
    }
    frames_ += caller.stack.frames().size() + 8;  // and about that much for the rest
    return known_[key] = std::move(caller);
  }

  StackReader reader_{Memory::Access::kDirect};
  BackwardCaller backward_;
  std::unordered_map<uint64_t, KnownCaller> known_;
  std::array<Recent, 64> recent_{};  // one cache miss, where the map takes three and a division
  size_t frames_ = 0;
};

[[gnu::noinline]] const record::Exception* findException() {
  thread_local StackReader reader(Memory::Access::kPeek);
  thread_local std::optional<record::Exception> exception;
  exception = reader.exception();
  return exception ? &*exception : nullptr;
}

}  // namespace

[[gnu::hot, gnu::flatten]] Caller findPythonCaller(int64_t backward) {
  thread_local Callers callers;
  const KnownCaller& known = callers.find(backward);
  return {.site = known.site ? &*known.site : nullptr,
          .stack = known.stack.hash() != 0 ? &known.stack : nullptr,
          .exception = handlesException() ? findException() : nullptr,
          .blocking_p2p = known.blocking_p2p};
}

}  // namespace commlens::python
