// Tells, while the job runs, which of its optimizer steps and marks end a step.
#pragma once

#include <cstdint>
#include <optional>

namespace commlens {

/// An optimizer has stepped on this thread. If that ends a step, it gives the number of that edge.
/// Optimizers that take turns make one step together, and none counts in a job that marks its own.
[[nodiscard]] std::optional<uint64_t> edgeAtOptimizerStep(uint32_t optimizer);

/// A step ends on this thread. It gives the number of that edge.
[[nodiscard]] uint64_t nextEdge();

}  // namespace commlens
