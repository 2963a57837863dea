// Sees DDP wait for its buckets, which it does on their futures and not on their Work.
//
// The reducer waits in one of autograd's final callbacks, and queues that after its last launch. So
// a callback that we queue at a launch runs just before it, and one that ours queues just after.
#pragma once

#include "hook/operation.h"
#include "hook/stream_wait.h"

namespace commlens {

/// The caller has taken an op's future. Unless that is DDP in a backward pass, these do nothing.
void noteFutureTaken(const OperationPtr& on_host);
void noteFutureTaken(const AwaitablePtr& on_gpu);

}  // namespace commlens
