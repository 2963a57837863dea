// Hears the ranges that Python opens with record_function, with or without a profiler.
#pragma once

namespace commlens {

/// For good. Throws if torch lacks the op that opens a range.
void listenToRanges();

}  // namespace commlens
