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

bool dispatchesAreWatched() {
  return dispatch_watcher != nullptr;
}

void DispatchScope::enter(const Dispatch& dispatch) {
  contained([&] { dispatch_watcher.load()->enter(dispatch); });
}

void DispatchScope::leave() {
  contained(dispatch_watcher.load()->leave);
}

}  // namespace commlens
