"""Where the thread that launches a process's ops was over time, by its samples."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from commlens.analysis.arrays import Flags, Integers
from commlens.analysis.ops.calls import MAIN_THREAD
from commlens.record.stacks import Stack
from commlens.tables.job import Tables


@dataclass(frozen=True)
class OpThread:
    """The runs of samples in which that thread's stack stayed the same."""

    spans_ns: Integers  # a start and an end for each
    which: Integers  # of `stacks`
    stacks: list[Stack | None]
    is_asleep: Flags
    period_ns: int

    @classmethod
    def of(cls, tables: Tables, process_index: int) -> "OpThread | None":
        """None if the process was not sampled."""
        if not (samples := tables.samples(process_index)):
            return None
        calls = tables.calls.filter(rank=tables.processes[process_index].rank)
        names = {*calls["thread"].drop_nulls().mode().sort().head(1)} or {MAIN_THREAD}
        if not (threads := [each for each in samples.threads if each.name in names]):
            return None
        thread = max(threads, key=lambda each: len(each.start_ns))
        cells, which = np.unique(thread.stack, return_inverse=True)
        ends_ns = np.append(thread.start_ns[1:], max(samples.until_ns, thread.start_ns[-1]))
        return cls(
            spans_ns=np.column_stack([thread.start_ns, ends_ns]),
            which=which,
            stacks=[samples.stack(cell) for cell in cells.tolist()],
            is_asleep=thread.cpu_share + thread.wait_share < 0.5,
            period_ns=int(samples.period_s * 1e9),
        )

    def has(self, condition: Callable[[Stack | None], bool]) -> Flags:
        """By run, whether its stack meets a condition."""
        return np.array(list(map(condition, self.stacks)), np.bool_)[self.which]

    def runs_at(self, times_ns: Integers) -> Integers:
        return np.asarray((self.spans_ns[:, 0].searchsorted(times_ns, "right") - 1).clip(0))
