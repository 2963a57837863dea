// The entry point of commlens's NCCL profiler plugin.
#pragma once

namespace commlens::nccl {

/// Readies the profiler plugin for NCCL to open. `proxy_detail` holds for later communicators.
void offer(bool proxy_detail);

}  // namespace commlens::nccl
