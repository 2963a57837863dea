"""All that a scenario may ask about a job's steps."""

from typing import Any

import numpy as np

from commlens.analysis.arrays import Flags, Floats, Groups
from commlens.analysis.chance import above_peers, find_excess
from commlens.analysis.ops.calls import RunArrays
from commlens.analysis.whatif.graph import StepGraph
from commlens.analysis.whatif.peers import Peers
from commlens.analysis.whatif.segments import ComputeSegments
from commlens.analysis.whatif.significance import HICCUP_S, least_gain_s
from commlens.analysis.whatif.simulator import Change
from commlens.analysis.whatif.work_table import WorkTable
from commlens.tables.job import Tables


class StepModel:
    """A job's work in every step that can be judged, and the graph of a sample of those steps.

    A `step_index` is a row of the work table, and a `rank_index` one of its columns.
    """

    def __init__(
        self,
        tables: Tables,
        arrays: RunArrays,
        table: WorkTable,
        graph: StepGraph,
        *,
        has_steps: bool,
    ) -> None:
        self.table, self.graph, self.calls = table, graph, arrays.calls
        self._calls = tables.calls
        self.has_steps, self.has_all_ranks = has_steps, not tables.absent_ranks
        self.ranks = arrays.ranks[table.process_indices]
        self.hosts = np.array([each.host for each in tables.processes])[table.process_indices]
        self.step_s = max(float(np.median(table.step_s)), 1e-9)
        self.every_step = np.arange(len(table.steps))
        self.peers = Peers(table, graph, arrays)
        self.segments = ComputeSegments(graph, table, self.peers, arrays.calls)
        # By segment, with the scenarios that were found so far fixed.
        self.work_s = self.segments.work_s
        # By step and rank: the work beyond that of peer ranks, and where that lasts.
        self.excess_s = np.zeros(table.work_s.shape)
        self.is_slow = np.zeros(table.work_s.shape, np.bool_)
        for members in (each for each in self.peers.members if len(each) > 1):
            found = self._compare(table.work_s[:, members])
            self.excess_s[:, members], self.is_slow[:, members] = found

    def call_of(self, row: int) -> dict[str, Any]:
        """The fields of the op that a row of the graph launches."""
        return self._calls.row(int(self.graph.call[row]), named=True)

    def _compare(self, work_s: Floats) -> tuple[Floats, Flags]:
        if self.has_steps and len(work_s) > 1:
            return find_excess(work_s, least_gain_s(self.step_s))
        # Nothing shows such a run's noise, so it is allowed the longest hiccup of a healthy host.
        totals_s = work_s.sum(axis=0)
        least_s = max(least_gain_s(float(self.table.step_s.sum())), HICCUP_S)
        slow = totals_s - np.quantile(totals_s, 0.25, method="lower") >= least_s
        return above_peers(work_s, slow), np.broadcast_to(slow, work_s.shape)

    def fix_work(self, added_s: Floats) -> tuple[Change, int]:
        """Changes the segments' work, so that later scenarios are looked for with this one fixed.

        Returns the change to simulate, and the launch before which most work was taken away.
        """
        self.work_s = self.work_s + added_s
        positions = Groups.of(self.segments.position)
        worst = positions.ids == positions.sum(np.minimum(added_s, 0)).argmin()
        launch = self.segments.late_for[np.where(worst, added_s, np.inf).argmin()]
        return self.segments.change(added_s), int(launch)
