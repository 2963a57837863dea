// Lets the NCCL plugin see which c10d op is calling NCCL.
#pragma once

#include <memory>
#include <optional>

#include "process/caller.h"
#include "process/group.h"
#include "record/writer.h"

namespace commlens {

/// An op that this thread is handing to its backend.
struct Dispatch {
  std::shared_ptr<const Group> group;
  std::optional<record::Ticket> event;  // null while recording is disabled, or if not described
  record::Launch launch;                // goes with the event
  std::shared_ptr<const Label> region;  // which the launch points into
};

/// Told on the op's own thread, before the backend is called and after.
struct DispatchWatcher {
  void (*enter)(const Dispatch&);
  void (*leave)();
};

/// `watcher` must stay for good.
void watchDispatches(const DispatchWatcher& watcher);
[[nodiscard]] bool dispatchesAreWatched();

/// NCCL has opened the plugin. If it does, that is no later than the first dispatch of any call, so
/// until then a call that repeats need not be described to the watcher.
void notePluginOpened();
[[nodiscard]] bool pluginIsOpen();

/// Tells the watcher that this thread is inside an op's dispatch, for as long as it lives.
class DispatchScope {
 public:
  /// Does nothing for null. Otherwise there must be a watcher.
  explicit DispatchScope(const Dispatch* dispatch) : entered_(dispatch != nullptr) {
    if (entered_) {
      enter(*dispatch);
    }
  }
  DispatchScope(const DispatchScope&) = delete;
  DispatchScope& operator=(const DispatchScope&) = delete;
  ~DispatchScope() {
    if (entered_) {
      leave();
    }
  }

 private:
  static void enter(const Dispatch& dispatch);
  static void leave();

  bool entered_;
};

}  // namespace commlens
