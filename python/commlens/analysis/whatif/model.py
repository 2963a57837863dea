"""All that a scenario may ask about a job's steps."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Floats, Groups, coalesce
from commlens.analysis.causes.probes import Activity
from commlens.analysis.chance import above_peers, find_excess
from commlens.analysis.ops.calls import RunArrays
from commlens.analysis.timeline.phases import Phases
from commlens.analysis.whatif.contrasts import SlowVsBaseline
from commlens.analysis.whatif.graph import StepGraph
from commlens.analysis.whatif.peers import Peers
from commlens.analysis.whatif.phase_times import phase_times
from commlens.analysis.whatif.pipelines import PipelineShape, find_pipeline
from commlens.analysis.whatif.sampling import choose_sample
from commlens.analysis.whatif.segments import MEDIAN, ComputeSegments, over
from commlens.analysis.whatif.significance import HICCUP_S, least_gain_s
from commlens.analysis.whatif.simulator import Change, StepSimulator
from commlens.analysis.whatif.wait_times import WaitTimes, wait_times
from commlens.analysis.whatif.work_table import WorkTable
from commlens.record.stacks import Stack
from commlens.tables.job import Tables

# Ranks whose phases are read. Each stands for 3% of a larger job, and costs a pass over its record.
_MEASURED_RANKS = 32
_TINY_BYTES = 1024  # an op of this size, such as a loss's, shows a link's latency alone
_LATENCY_S = 1e-4  # for a job without such ops: about what a collective between hosts has
# These move parameters or gradients, which are as large for a small microbatch as for a large one.
_OF_PARAMETERS = ("fsdp_unshard", "fsdp_reduce", "ddp_bucket", "zero_gather", "zero_reduce")


class StepModel:
    """A job's work in every step that can be judged, and the graph of a sample of those steps.

    A `step_index` is a row of the work table, and a `rank_index` one of its columns.
    """

    def __init__(
        self,
        tables: Tables,
        arrays: RunArrays,
        phases: Phases,
        table: WorkTable,
        graph: StepGraph,
        *,
        has_steps: bool,
    ) -> None:
        self.table, self.graph, self.sample = table, graph, choose_sample(table)
        self.calls, self.call_fields = arrays.calls, tables.calls
        self.phases, self.activity = phases, Activity(tables, phases)
        self.has_steps, self.has_all_ranks = has_steps, not tables.absent_ranks
        self.ranks = arrays.ranks[table.process_indices]
        self.hosts = np.array([each.host for each in tables.processes])[table.process_indices]
        self.step_s = max(float(np.median(table.step_s)), 1e-9)
        self.every_step = np.arange(len(table.steps))
        self.rank_index = table.process_indices.searchsorted(graph.process_index)  # by row
        self.peers = Peers(table, graph, arrays)
        self.segments = ComputeSegments(graph, table, self.peers, arrays.calls)
        self.rank_steps = len(self.ranks) * len(self.sample.steps)
        # With the scenarios that were found so far fixed: the work by segment, and by row whether
        # its op already has a fix.
        self.work_s = self.segments.work_s
        self.has_fix = np.zeros(len(graph), np.bool_)
        self.compare_peers(table.work_s)

    def compare_peers(self, work_s: Floats) -> None:
        """Sets, by step and rank, the work beyond that of peer ranks, and where that lasts."""
        self.excess_s = np.zeros(work_s.shape)
        self.is_slow = np.zeros(work_s.shape, np.bool_)
        for members in (each for each in self.peers.members if len(each) > 1):
            self.excess_s[:, members], self.is_slow[:, members] = self._compare(work_s[:, members])

    def _compare(self, work_s: Floats) -> tuple[Floats, Flags]:
        if self.has_steps and len(work_s) > 1:
            return find_excess(work_s, least_gain_s(self.step_s))
        # Nothing shows such a run's noise, so it is allowed the longest hiccup of a healthy host.
        totals_s = work_s.sum(axis=0)
        least_s = max(least_gain_s(float(self.table.step_s.sum())), HICCUP_S)
        slow = totals_s - np.quantile(totals_s, 0.25, method="lower") >= least_s
        return above_peers(work_s, slow), np.broadcast_to(slow, work_s.shape)

    def call_of(self, row: int) -> dict[str, Any]:
        """The fields of the op that a row of the graph launches."""
        return self.call_fields.row(int(self.graph.call[row]), named=True)

    def launches_where(self, condition: pl.Expr) -> Flags:
        """The rows that launch an op whose fields meet a condition."""
        calls = self.call_fields.select(condition.fill_null(False)).to_series().to_numpy()
        return np.asarray(calls[self.graph.call] & self.graph.launches)

    @cached_property
    def pipeline(self) -> PipelineShape | None:
        if not self.has_all_ranks:
            return None
        ranks = self.peers.stage, self.table.process_indices
        return find_pipeline(self.graph, *ranks, self.calls, self.call_fields, self.phases)

    def fixed_cost_s(self, shape: PipelineShape) -> Floats:
        """By launch, the part of a transfer that each microbatch pays again, however small."""
        graph = self.graph
        lines = Groups.of(graph.process_index, graph.step, graph.call, graph.launches)
        repeats = lines.sizes[lines.ids]
        of_parameters = self.launches_where(pl.col("purpose").is_in(_OF_PARAMETERS))
        in_each = repeats >= np.maximum(shape.microbatches, 1 + of_parameters)
        return np.where(in_each, np.where(of_parameters, graph.transfer_s, self.latency_s), 0)

    @cached_property
    def crosses_roles(self) -> Flags:
        """By row, whether its op joins ranks that have different roles, as stages have."""
        operations = Groups.of(self.graph.operation[self.graph.launch])
        role = self.peers.role[self.rank_index]
        return np.asarray((operations.min(role) != operations.max(role))[operations.ids])

    @cached_property
    def simulator(self) -> StepSimulator:
        return StepSimulator(self.graph, self.sample, self.crosses_roles)

    @cached_property
    def phase_s(self) -> dict[str, Floats]:
        """By phase and segment, the work as it was recorded."""
        measured, mean_s = [], self.table.work_s.mean(axis=0)
        for members in self.peers.members:
            count = min(-(-_MEASURED_RANKS * len(members) // len(self.ranks)), len(members))
            places = (2 * np.arange(count) + 1) * len(members) // (2 * count)
            measured.append(members[np.argsort(mean_s[members], kind="stable")][places])
        processes = self.table.process_indices[np.concatenate(measured)]
        return phase_times(self.graph, self.segments, self.phases, processes)

    @cached_property
    def wait_s(self) -> WaitTimes:
        return wait_times(self.graph)

    @property
    def mostly_waits(self) -> bool:
        return bool(sum(each.sum() for each in self.wait_s) > self.segments.work_s.sum())

    @cached_property
    def latency_s(self) -> Floats:
        """By launch, the part of its transfer that more bandwidth would not shorten."""
        graph = self.graph
        is_tiny = (graph.bytes >= 0) & (graph.bytes <= _TINY_BYTES) & (graph.transfer_s > 0)
        tiny_s, call = np.where(is_tiny, graph.transfer_s, np.nan), graph.call
        latency_s = over(self.calls.group_key[call], tiny_s, MEDIAN)
        latency_s = coalesce(latency_s, over(self.calls.on_host[call] * 1, tiny_s, MEDIAN))
        return np.minimum(graph.transfer_s, coalesce(latency_s, _LATENCY_S))

    def sampled_s(self, has_it: Callable[[Stack], bool]) -> Floats:
        """By segment, the work that the host did under some stacks, as far as samples show."""
        everything = np.ones(len(self.segments), np.bool_)
        spans = SlowVsBaseline(everything, ~everything).spans(self.graph, self.segments)
        probes = self.activity.probe(spans).frame
        probes = probes.filter(self.activity.is_in(has_it), pl.col("kind") != "device")
        seconds = Groups(probes["unit"].to_numpy(), len(everything)).sum(
            probes["length_s"].to_numpy()
        )
        return self.segments.spread(seconds, np.isin(np.arange(len(everything)), spans["unit"]))

    def fix_work(self, added_s: Floats) -> tuple[Change, int]:
        """Changes the segments' work, so that later scenarios are looked for with this one fixed.

        Returns the change to simulate, and the launch before which most work was taken away.
        """
        self.work_s = self.work_s + added_s
        vars(self).pop("bubble_s", None)  # which was of the work before
        positions = Groups.of(self.segments.position)
        worst = positions.ids == positions.sum(np.minimum(added_s, 0)).argmin()
        launch = self.segments.late_for[np.where(worst, added_s, np.inf).argmin()]
        return self.segments.change(added_s), int(launch)

    def fix_ops(self, ops: Flags) -> int:
        """Keeps later scenarios off these launches. Returns one of the line that costs most."""
        self.has_fix |= ops
        rows = np.flatnonzero(ops)
        lines = Groups.of(self.calls.line[self.graph.call[rows]])
        cost_s = (self.wait_s.transfer_s + self.graph.transfer_s)[rows]
        return int(rows[lines.argmax(cost_s)[lines.sum(cost_s).argmax()]])

    @cached_property
    def bubble_s(self) -> Floats:
        """By launch, the part of its wait for another role that equal roles would have too.

        That is measured in a replay with instant transfers, and never exceeds a step's real waits.
        """
        waited_s = self.wait_s.for_peers_s * self.crosses_roles
        replayed_s = np.nan_to_num(self.simulator.waits_s(self._evened()))
        cells = Groups.of(self.graph.process_index, self.graph.step)
        share = cells.sum(replayed_s) / cells.sum(waited_s).clip(1e-12)
        return np.asarray(waited_s * share.clip(0, 1)[cells.ids])

    def _evened(self) -> Change:
        """Gives all ranks the same work, and makes transfers instant."""
        segments, peers = self.segments, self.segments.across_peers
        work_s = (peers.sum(self.work_s) / peers.sizes)[peers.ids]
        role_s = Groups.of(segments.role).sum(work_s) / np.bincount(self.peers.role)
        work_s *= (work_s.sum() / len(self.ranks) / role_s.clip(1e-12))[segments.role]
        return segments.change(work_s - segments.work_s) + Change(0, -self.graph.transfer_s)
