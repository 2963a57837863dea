// How an event ends, unless it is timed on a GPU.
#pragma once

#include "hook/forwarding_work.h"
#include "hook/group_registry.h"
#include "hook/operation.h"

namespace commlens {

/// The timing that row `op_index` of kOps is expected to get on this route.
[[nodiscard]] record::Timing expectedTiming(const Route& route, size_t op_index);

/// Sees to it that a dispatched op ends. `work` is what the backend returned, or null for an op
/// that returns nothing; it is replaced where the caller's waiting must be seen.
void followOnHost(OperationPtr operation, Route& route, size_t op_index, WorkPtr& work);

}  // namespace commlens
