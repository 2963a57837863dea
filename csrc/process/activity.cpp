#include "process/activity.h"

#include <atomic>

#include "process/threads.h"

namespace commlens {
namespace {

std::atomic<uint64_t> gpu_ops = 0;

}  // namespace

[[gnu::hot]] void countOp(bool on_gpu) {
  ++thisThread().activity;
  if (on_gpu) {
    ++gpu_ops;
  }
}

void countBackward() {
  ++thisThread().activity;
}

uint64_t threadActivity() {
  return thisThread().activity;
}

uint64_t gpuOpsLaunched() {
  return gpu_ops;
}

}  // namespace commlens
