#include "process/dispatch.h"

#include <atomic>

#include "process/fault.h"

namespace commlens {
namespace {

std::atomic<const DispatchWatcher*> dispatch_watcher = nullptr;

}  // namespace

void watchDispatches(const DispatchWatcher& watcher) {
  dispatch_watcher = &watcher;
}

DispatchScope::DispatchScope(const Dispatch& dispatch) : watcher_(dispatch_watcher) {
  if (watcher_ != nullptr) {
    contained([&] { watcher_->enter(dispatch); });
  }
}

DispatchScope::~DispatchScope() {
  if (watcher_ != nullptr) {
    contained(watcher_->leave);
  }
}

}  // namespace commlens
