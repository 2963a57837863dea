"""What the names of torch's ranges mean. csrc/process/ranges.cpp has the same names."""

import numpy as np

from commlens.record.column import Integers

OPTIMIZER = "Optimizer.step#"
LOADER = "enumerate(DataLoader)#"
NO_WORKERS = "SingleProcessDataLoaderIter"  # in the name of such a range
DDP_FORWARD = "DistributedDataParallel.forward"
FORWARD = (DDP_FORWARD, "FSDP::root_pre_forward")
GPU_SYNC = "Waiting for the GPU"
IDLE = "Waiting for work"
COLLECTION = "Python garbage collection"
# csrc/process/modules.cpp makes these, around an FSDP2 module's own work.
MODULE_PASS = r"^FSDP::(?:forward|backward) \((.*)\)$"


def busy_within(intervals_ns: Integers, from_ns: Integers, to_ns: Integers) -> Integers:
    """Measures how much of each span some sorted, disjoint intervals cover."""
    totals_ns = np.append(0, np.cumsum(np.diff(intervals_ns).ravel()))
    starts_ns = np.append(intervals_ns[:, 0], 2**62)

    def until(at_ns: Integers) -> Integers:
        over = intervals_ns[:, 1].searchsorted(at_ns)
        return np.asarray(totals_ns[over] + (at_ns - starts_ns[over]).clip(0))

    return until(to_ns) - until(from_ns)
