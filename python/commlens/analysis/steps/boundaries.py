"""Where each rank ended its steps, by the job's own marks or by its optimizer."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Integers
from commlens.record.optimizer_steps import Rounds, number_steps
from commlens.tables.job import Tables
from commlens.tables.process import ProcessState

UNKNOWN_NS = -1
_SAMPLED = "profiler"  # what a report calls the source of such steps


@dataclass(frozen=True)
class StepBoundaries:
    """When each process ended each step, on its own clock. It is sorted by process and step."""

    source: str
    count: int  # of the whole run, with the steps that a full record has dropped
    process_index: Integers
    step: Integers
    start_ns: Integers  # only a trace has these
    end_ns: Integers
    # A server's steps differ by their requests, so none is a warm-up or slower than it should be.
    are_served: bool = False

    @property
    def is_sample(self) -> bool:
        """Whether these are only some of the job's steps, with nothing known of those between."""
        return self.source == _SAMPLED

    def rows_of(self, process_index: int) -> slice:
        return slice(*self.process_index.searchsorted([process_index, process_index + 1]).tolist())

    def find(self, process_index: Integers, step: Integers) -> Integers:
        """The rows of these steps, or -1."""
        if not len(self.process_index):
            return np.full(len(process_index), -1)
        keys, wanted = (self.process_index << 36) + self.step, (process_index << 36) + step
        rows = keys.searchsorted(wanted).clip(max=len(keys) - 1)
        return np.where(keys[rows] == wanted, rows, -1)


def find_boundaries(tables: Tables) -> StepBoundaries | None:
    if count := max(process.steps for process in tables.processes):
        source = _SAMPLED if tables.steps_are_sampled else "marked"
        return _boundaries(tables, source, count, tables.steps)
    rounds = tables.optimizer_steps
    counts = rounds.group_by("rank").len().filter(pl.col("len") > 1)
    if counts.is_empty():
        return None
    lead = rounds.filter(rank=counts["rank"].min())
    columns = lead.select("round", "optimizer", "end_ns")
    ends_step, numbers = number_steps(Rounds(*(each.to_numpy() for each in columns)))
    steps = lead.filter(ends_step).select("round", step=numbers)
    ends = rounds.filter(pl.col("rank").is_in(_in_step_with(tables, lead))).join(steps, on="round")
    ends = ends.with_columns(start_ns=pl.lit(None, pl.Int64))
    return _boundaries(tables, "optimizer", int(numbers[-1]) + 1, ends)


def _in_step_with(tables: Tables, lead: pl.DataFrame) -> list[int]:
    """The ranks whose rounds are the lead's. One that was read or killed midway may be one off.

    On GPUs it may be any number off, since the other hosts run ahead of one that is stuck.
    """
    lasts = dict(tables.optimizer_steps.group_by("rank").agg(pl.col("round").max()).rows())
    ended = all(
        each.state is ProcessState.EXITED and not each.exit_code for each in tables.processes
    )
    if not ended and (tables.calls["device"] != "cpu").any():
        return list(lasts)
    return [rank for rank, last in lasts.items() if abs(last - lead["round"][-1]) <= (not ended)]


def _boundaries(tables: Tables, source: str, count: int, ends: pl.DataFrame) -> StepBoundaries:
    ends = ends.filter(pl.col("step") < 2**36).sort("rank", "step")
    ranks = np.array([process.rank for process in tables.processes])
    columns = ends.select("step", pl.col("start_ns").fill_null(UNKNOWN_NS), "end_ns")
    process_index = ranks.searchsorted(ends["rank"].to_numpy())
    step, start_ns, end_ns = (each.to_numpy() for each in columns)
    return StepBoundaries(
        source, count, process_index, step, start_ns, end_ns, bool(tables.step_kinds)
    )
