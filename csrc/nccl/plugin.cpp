// What NCCL calls, from any of its threads. It finds us by our library's name among those that are
// loaded, so a process without commlens that inherits NCCL_PROFILER_PLUGIN opens nothing.
#include "nccl/plugin.h"

#include <atomic>
#include <mutex>

#include "nccl/abi.h"
#include "nccl/tracker.h"
#include "process/dispatch.h"
#include "process/fault.h"

namespace commlens::nccl {
namespace {

constexpr int kKernelEvents =
    abi::kGroupApi | abi::kCollApi | abi::kP2pApi | abi::kColl | abi::kP2p | abi::kKernelChannel;
constexpr int kProxyEvents = abi::kProxyOp | abi::kProxyStep;

constexpr int kInvalidUsage = 5;  // an ncclResult_t

std::atomic<int> event_mask = 0;  // until the plugin is offered

/// A forked child can't use NCCL, so the lock needs no care at a fork.
struct GuardedTracker {
  std::mutex mutex;
  Tracker tracker;
};

GuardedTracker& guardedTracker() {
  static auto* guarded = new GuardedTracker;
  return *guarded;
}

/// Always succeeds: a fault of ours must not become NCCL's.
template <typename Action>
int withTracker(const Action& action) noexcept {
  contained([&] {
    const std::scoped_lock lock(guardedTracker().mutex);
    action(guardedTracker().tracker);
  });
  return 0;
}

int init(void** context, uint64_t id, int* mask, const char* name, int /*nodes*/, int ranks,
         int rank, void* /*logger*/) {
  *context = nullptr;
  *mask = event_mask;
  if (*mask == 0) {
    return kInvalidUsage;  // and NCCL goes on without a plugin
  }
  notePluginOpened();
  return withTracker(
      [&](Tracker& tracker) { *context = tracker.open(id, name, ranks, rank).opaque(); });
}

int start(void* context, void** handle, abi::Descriptor* descriptor) {
  *handle = nullptr;
  return withTracker([&](Tracker& tracker) {
    *handle = tracker.start(Handle::from(context), *descriptor).opaque();
  });
}

int stop(void* handle) {
  return withTracker([&](Tracker& tracker) { tracker.stop(Handle::from(handle)); });
}

int enterState(void* handle, int state, abi::StateArguments* arguments) {
  return withTracker([&](Tracker& tracker) {
    tracker.enterState(Handle::from(handle), state,
                       arguments != nullptr ? *arguments : abi::StateArguments{});
  });
}

int finalize(void* context) {
  return withTracker([&](Tracker& tracker) { tracker.close(Handle::from(context)); });
}

}  // namespace

void offer(bool proxy_detail) {
  event_mask = kKernelEvents | (proxy_detail ? kProxyEvents : 0);
  Request::watch();
}

}  // namespace commlens::nccl

extern "C" [[gnu::visibility("default")]] const commlens::nccl::abi::Profiler ncclProfiler_v5 = {
    .name = "commlens",
    .init = commlens::nccl::init,
    .start = commlens::nccl::start,
    .stop = commlens::nccl::stop,
    .enter_state = commlens::nccl::enterState,
    .finalize = commlens::nccl::finalize};
