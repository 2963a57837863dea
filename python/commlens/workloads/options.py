"""What the commands ask of the workloads. It needs no torch."""

from dataclasses import dataclass
from typing import NamedTuple

OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv")
DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64")


@dataclass(frozen=True)
class BenchOptions:
    """The flags of `commlens bench`, once they have been checked."""

    ops: list[str]
    sizes_bytes: list[int]
    dtype: str
    warmup: int
    repeats: int
    skew_ratio: float | None
    pairs: bool
    flops: bool
    model: str | None
    brief: bool = False  # the sweep stops at sizes that take long


@dataclass(frozen=True)
class ReplayOptions:
    """The flags of `commlens replay` that each rank needs."""

    warmup: int
    replays: int
    reuse_tensors: bool
    keep_gaps: bool
    profiled: range  # of replays
    profile_directory: str


class Place(NamedTuple):
    """Where one rank of a workload stands among the others."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    store_file: str | None = None


# The job that `commlens doctor` runs has enough steps for a verdict, and a delay well above a busy
# machine's noise. It ends itself at the limit, in case the doctor is killed.
PROBE_STEPS, PROBE_DELAY_S, PROBE_LIMIT_S = 20, 0.05, 120
