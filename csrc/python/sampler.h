// A thread that looks at the stacks of the job's Python threads, about 100 times a second. It
// neither takes the GIL nor sends a signal, and only reads the job's memory through the kernel.
#pragma once

#include "record/writer.h"

namespace commlens::python {

/// Samples until the process exits, or notes in the record why it can't.
void startSampler(record::Writer& writer);

/// In its place, for a job that has turned it off.
void declineSampler(record::Writer& writer);

/// Whether it has found that it can.
[[nodiscard]] bool isSampling();

}  // namespace commlens::python
