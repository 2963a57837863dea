"""Says which step a rank was in, in a job that doesn't mark them."""

from functools import cached_property

import numpy as np

from commlens.analysis.ops.all_to_all import parts_of
from commlens.analysis.ops.calls import RunArrays, arrays_of
from commlens.analysis.steps.boundaries import StepBoundaries, find_boundaries
from commlens.analysis.steps.run_steps import find_steps
from commlens.tables.job import Tables
from commlens.tables.store import NO_BOUND

_MOST_INFERRED = 3  # ranks, since each takes as long as reading a hundred records


class StepNumbers:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.marks = find_boundaries(tables)
        self._inferred: dict[int, StepBoundaries | None] = {}

    def at(self, process_index: int, local_ns: int) -> int | None:
        marks = self.marks or self._infer(process_index)
        if marks is None or marks.source not in ("optimizer", "inferred"):
            return None
        own = marks.rows_of(process_index)
        if len(ended := marks.step[own][marks.end_ns[own] < local_ns]):
            return int(ended[-1]) + 1
        return 0 if 0 in marks.step[own][:1] else None

    @cached_property
    def _arrays(self) -> RunArrays:
        return arrays_of(self._tables, parts_of(self._tables))

    def _infer(self, process_index: int) -> StepBoundaries | None:
        """Only a record that has all its events tells their numbers."""
        tables = self._tables
        if (
            process_index not in self._inferred
            and len(self._inferred) < _MOST_INFERRED
            and tables.stacks
        ):
            highs = (np.arange(len(tables.processes)) == process_index) * NO_BOUND
            launches = tables.store.excerpt(0 * highs, highs)()
            numbers, self._inferred[process_index] = launches.columns["number"].values, None
            if len(numbers) and numbers[-1] == len(numbers) - 1:
                shared = self._arrays, None, tables.ranges(slice(process_index, process_index + 1))
                steps = find_steps(shared, lambda: launches)
                self._inferred[process_index] = steps.marks if steps.found and steps.sure else None
        return self._inferred.get(process_index)
