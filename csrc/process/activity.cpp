#include "process/activity.h"

#include <atomic>

namespace commlens {
namespace {

thread_local uint64_t thread_activity = 0;
std::atomic<uint64_t> gpu_ops = 0;

}  // namespace

[[gnu::hot]] void countOp(bool on_gpu) {
  ++thread_activity;
  if (on_gpu) {
    ++gpu_ops;
  }
}

void countBackward() {
  ++thread_activity;
}

uint64_t threadActivity() {
  return thread_activity;
}

uint64_t gpuOpsLaunched() {
  return gpu_ops;
}

}  // namespace commlens
