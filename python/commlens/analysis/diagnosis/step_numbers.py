"""Says which step a rank was in, in a job that doesn't mark them."""

from functools import cached_property

import numpy as np

from commlens.analysis.timeline.all_to_all import parts_of
from commlens.analysis.timeline.calls import RunArrays, arrays_of
from commlens.analysis.timeline.marks import StepMarks, find_marks
from commlens.analysis.timeline.steps import find_steps
from commlens.tables.job import Tables
from commlens.tables.store import NO_BOUND

_MOST_INFERRED = 3  # ranks, since each takes as long as reading a hundred records


class StepNumbers:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.marks = find_marks(tables)
        self._inferred: dict[int, StepMarks | None] = {}

    def at(self, slot: int, local_ns: int) -> int | None:
        marks = self.marks or self._infer(slot)
        if marks is None or marks.source not in ("optimizer", "inferred"):
            return None
        own = marks.rows_of(slot)
        if len(ended := marks.step[own][marks.end_ns[own] < local_ns]):
            return int(ended[-1]) + 1
        return 0 if 0 in marks.step[own][:1] else None

    @cached_property
    def _arrays(self) -> RunArrays:
        return arrays_of(self._tables, parts_of(self._tables))

    def _infer(self, slot: int) -> StepMarks | None:
        """Only a record that has all its events tells their numbers."""
        tables = self._tables
        if slot not in self._inferred and len(self._inferred) < _MOST_INFERRED and tables.stacks:
            highs = (np.arange(len(tables.processes)) == slot) * NO_BOUND
            launches = tables.store.excerpt(0 * highs, highs)()
            numbers, self._inferred[slot] = launches.columns["number"].values, None
            if len(numbers) and numbers[-1] == len(numbers) - 1:
                shared = self._arrays, None, tables.ranges(slice(slot, slot + 1))
                steps = find_steps(shared, lambda: launches)
                self._inferred[slot] = steps.marks if steps.found and steps.sure else None
        return self._inferred.get(slot)
