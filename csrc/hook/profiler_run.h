// Guards our rows in torch.profiler against a profiler that has stopped.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/profiler/orchestration/observer.h>

#include <memory>
#include <mutex>

namespace commlens {

/// The profiler that watches the thread that makes this. Any thread may ask whether it has been
/// stopped, which C++ code can do without telling us.
///
/// It is a template so that what one torch or another lacks is left out, and breaks no build.
template <typename State = torch::profiler::impl::ProfilerStateBase>
class ProfilerRun {
 public:
  [[nodiscard]] bool stopped() const {
    return global_ != nullptr ? current(true) != global_
                              : own_ != nullptr && Peek::hasNoCallback(*own_);
  }

  /// Does nothing if the profiler may be reading its rows, or has read them. It is marked as
  /// stopped before it reads them, and holds its mutex meanwhile.
  template <typename Action>
  void unlessStopping(const Action& action) const {
    const std::shared_ptr<State> global = global_ != nullptr ? heldGlobal() : nullptr;
    const std::unique_lock<std::mutex> lock =
        Peek::tryLock(global_ != nullptr ? global.get() : own_);
    if ((lock.mutex() == nullptr || lock.owns_lock()) && !stopped()) {
      action();
    }
  }

  /// Where the profiler's end callback finds its state, whichever thread it runs on. Nothing else
  /// of the caller's thread-local state is kept: it holds Python objects, which need the GIL.
  [[nodiscard]] const std::shared_ptr<c10::ThreadLocalDebugInfo>& debugInfo() const {
    return debug_info_;
  }

 private:
  struct Peek : State {
    template <typename Self = Peek>
    static bool hasNoCallback(const State& state) {
      if constexpr (requires { &Self::handle_; }) {
        return state.*&Self::handle_ == 0;
      } else {
        return false;
      }
    }

    /// It doesn't wait, since a profiler that is stopping may need the GIL that our thread has.
    template <typename Self = Peek>
    static std::unique_lock<std::mutex> tryLock(State* state) {
      if constexpr (requires { &Self::state_mutex_; }) {
        if (state != nullptr) {
          return {state->*&Self::state_mutex_, std::try_to_lock};
        }
      }
      return {};
    }
  };

  /// Older versions of torch only lend it.
  static std::shared_ptr<State> heldGlobal() {
    if constexpr (requires { State::getGlobal().get(); }) {
      return State::getGlobal();
    } else {
      return {std::shared_ptr<void>(), current(true)};
    }
  }

  static State* current(bool global) {
    if constexpr (requires { State::getGlobal().get(), State::getTLS(); }) {
      return global ? State::getGlobal().get() : State::getTLS();
    } else if constexpr (requires { State::get(global); }) {
      return State::get(global);
    } else {
      return nullptr;
    }
  }

  std::shared_ptr<c10::ThreadLocalDebugInfo> debug_info_ = c10::ThreadLocalDebugInfo::current();
  const State* global_ = current(true);
  State* own_ = current(false);  // which the debug info keeps alive
};

}  // namespace commlens
