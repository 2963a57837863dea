#include "process/caller.h"

#include <atomic>
#include <utility>

#include "process/fork.h"

namespace commlens {
namespace {

std::atomic<CallerFinder> caller_finder = nullptr;
thread_local std::shared_ptr<const Label> thread_region;

std::shared_ptr<const Label>& latestRegionSlot() {
  static auto* region = new std::shared_ptr<const Label>;
  return *region;
}

}  // namespace

void setCallerFinder(CallerFinder finder) {
  caller_finder = finder;
}

[[gnu::hot]] Caller findCaller(int64_t backward) {
  const CallerFinder finder = caller_finder;
  return finder == nullptr ? Caller{} : finder(backward);
}

void setRegion(std::optional<std::string> name) {
  thread_region = name ? std::make_shared<const Label>(std::move(*name)) : nullptr;
  const std::scoped_lock lock(forkSafeMutex<Label>());
  latestRegionSlot() = thread_region;
}

[[gnu::hot]] const std::shared_ptr<const Label>& threadRegion() {
  return thread_region;
}

std::shared_ptr<const Label> latestRegion() {
  const std::scoped_lock lock(forkSafeMutex<Label>());
  return latestRegionSlot();
}

}  // namespace commlens
