// Finds the line of the user's code that issued an op.
#pragma once

#include <cstdint>

#include "process/caller.h"

namespace commlens::python {

/// This thread's stack, and its innermost line outside torch. Needs no GIL.
///
/// A thread with none of the user's code on its stack works for another, whose frames are put
/// outside its own: where it was started or, for one of torch's, the call of backward().
[[nodiscard]] Caller findPythonCaller(int64_t backward);

}  // namespace commlens::python
