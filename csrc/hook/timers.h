// The process's device timers, one for each GPU.
#pragma once

#include "device/timer.h"

namespace commlens {

/// The timer of a GPU, made on the first call and never destroyed. Null while device timing is
/// off, and for a GPU that has no context.
[[nodiscard]] device::Timer* timerFor(int ordinal);

}  // namespace commlens
