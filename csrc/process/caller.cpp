#include "process/caller.h"

#include <atomic>
#include <utility>

#include "process/fork.h"
#include "process/threads.h"

namespace commlens {
namespace {

std::atomic<CallerFinder> caller_finder = nullptr;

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
  const auto& region = thisThread().region =
      name ? std::make_shared<const Label>(std::move(*name)) : nullptr;
  const std::scoped_lock lock(forkSafeMutex<Label>());
  latestRegionSlot() = region;
}

std::shared_ptr<const Label> latestRegion() {
  const std::scoped_lock lock(forkSafeMutex<Label>());
  return latestRegionSlot();
}

}  // namespace commlens
