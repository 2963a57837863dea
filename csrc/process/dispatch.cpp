#include "process/dispatch.h"

#include <atomic>

#include "process/fault.h"

namespace commlens {
namespace {

std::atomic<const DispatchWatcher*> dispatch_watcher = nullptr;
std::atomic<bool> plugin_is_open = false;

}  // namespace

void watchDispatches(const DispatchWatcher& watcher) {
  dispatch_watcher = &watcher;
}

bool dispatchesAreWatched() {
  return dispatch_watcher != nullptr;
}

void notePluginOpened() {
  plugin_is_open = true;
}

bool pluginIsOpen() {
  return plugin_is_open;
}

void DispatchScope::enter(const Dispatch& dispatch) {
  contained([&] { dispatch_watcher.load()->enter(dispatch); });
}

void DispatchScope::leave() {
  contained(dispatch_watcher.load()->leave);
}

}  // namespace commlens
