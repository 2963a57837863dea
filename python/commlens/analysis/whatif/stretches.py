"""A rank's work from one launch to the next, beside like work on other ranks and in other steps."""

import numpy as np
import polars as pl

from commlens.analysis.arrays import Floats, Groups, Integers
from commlens.analysis.ops.calls import CallArrays
from commlens.analysis.whatif.graph import Graph
from commlens.analysis.whatif.replay import Change
from commlens.analysis.whatif.roles import Roles
from commlens.analysis.whatif.step_stats import WorkTable


class Stretches:
    """A stretch ends at a launch or at the end of a step, whatever waits lie in it.

    `row` and `column` are its step's and its rank's in the table. Stretches of one `place` are like
    work: they end at the same line, for the same time, on ranks of one role.
    """

    def __init__(self, graph: Graph, table: WorkTable, roles: Roles, calls: CallArrays) -> None:
        launches = graph["launches"].to_numpy()
        closes = launches | ~graph["waits"].to_numpy()
        ends = np.flatnonzero(closes)
        self.of_action = np.cumsum(closes) - closes
        work_s = graph["work_s"].to_numpy()
        self.work_s = Groups(self.of_action, len(ends)).sum(work_s)
        whole_s = self.work_s[self.of_action]
        self._share = np.divide(work_s, whole_s, out=closes * 1.0, where=whole_s > 0)
        self.row = table.steps.searchsorted(graph["step"].to_numpy()[ends])
        self.column = table.process_indices.searchsorted(graph["process_index"].to_numpy()[ends])
        self.role = roles.role[self.column]

        # One collective may be called from another line on some ranks.
        call = graph["call"].to_numpy()
        first = np.where(
            calls.is_message[call[ends]], ends, ends + graph["operation"].to_numpy()[ends]
        )
        line = np.where(launches[ends], calls.line[call[first]], -1)
        # From the step's end, since an evaluation before it may run the same lines.
        repeats = Groups.of(self.row, self.column, line)
        order = np.argsort(repeats.ids, kind="stable")
        turn = np.empty(len(ends), np.int64)
        turn[order] = np.cumsum(repeats.sizes)[repeats.ids[order]] - np.arange(len(ends))
        self.place = Groups.of(self.role, line, turn).ids
        self.alike = Groups.of(self.place, self.row)  # in one step

        # Work after a step's last op makes the rank late for the next step's first.
        firsts = Groups.of(self.column[launches[ends]])
        first_launch = ends[launches[ends]][firsts.firsts]
        following = np.append(ends[1:], 0)
        has_next = np.diff(self.column, append=-1) == 0
        self.late_for = np.where(
            launches[ends], ends, np.where(has_next, following, first_launch[self.column])
        )

    def change(self, added_s: Floats) -> Change:
        return Change(work_s=added_s[self.of_action] * self._share)


def over(keys: Integers, values: Floats, statistic: pl.Expr) -> Floats:
    """For each value `x`, a statistic of those with its key. It passes over NaN."""
    frame = pl.DataFrame({"key": keys, "x": values}, nan_to_null=True)
    return frame.select(statistic.over("key")).to_series().to_numpy()


MEDIAN = pl.col("x").median()
LOWER_MEDIAN = pl.col("x").quantile(0.5, "lower")
