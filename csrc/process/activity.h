// Counts what the job's threads have launched, whether or not it is being recorded. By these counts
// python/commlens/capture/unseen.py tells what happened between two calls that it watches.
#pragma once

#include <cstdint>

namespace commlens {

/// The calling thread is launching an op.
void countOp(bool on_gpu);
/// The calling thread is starting a backward pass, whose ops autograd's threads may launch for it.
void countBackward();

/// How many ops and backward passes the calling thread has started.
[[nodiscard]] uint64_t threadActivity();
/// How many ops on a GPU all threads have launched.
[[nodiscard]] uint64_t gpuOpsLaunched();

}  // namespace commlens
