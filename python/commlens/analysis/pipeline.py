"""The driver that takes a run from its tables to a report's figures, a verdict and a diagnosis."""

import bisect
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from commlens.analysis.arrays import Integers
from commlens.analysis.hangs.check import STUCK_AFTER_S, check_job
from commlens.analysis.hangs.findings import Check, Finding
from commlens.analysis.hangs.job import Job
from commlens.analysis.logs.check import check_log
from commlens.analysis.ops.all_to_all import parts_of
from commlens.analysis.ops.calls import RunArrays, arrays_of
from commlens.analysis.steps.boundaries import StepBoundaries, find_boundaries
from commlens.analysis.steps.lead import Lead, LeadSteps, read_lead, steps_in
from commlens.analysis.steps.run_steps import RunSteps, find_steps
from commlens.analysis.timeline.building import Timeline
from commlens.analysis.timeline.ops import Window
from commlens.analysis.timeline.phases import Phases
from commlens.analysis.verdict import judge
from commlens.analysis.whatif.actions import Actions, actions_of
from commlens.analysis.whatif.findings import Verdict
from commlens.analysis.whatif.graph import StepGraph, graph_of
from commlens.analysis.whatif.hypotheses import Hypothesis
from commlens.analysis.whatif.sampling import Sample, choose_sample, span_bounds
from commlens.analysis.whatif.work_table import WorkTable, step_stats_of, tabulate
from commlens.analysis.windows.cutting import Windows
from commlens.analysis.windows.digest import (
    CallSignatures,
    Digest,
    Digests,
    digest_of,
    for_diagnosis,
    signs_of,
)
from commlens.analysis.windows.summary import Summary, merge, summarise
from commlens.errors import InputError
from commlens.record.layout import Pause
from commlens.tables.job import Tables
from commlens.tables.store import NO_BOUND
from commlens.workers import InTurn, Threads, Workers


class Outcome(NamedTuple):
    """What one pass over all of a run's windows gives."""

    summary: Summary
    verdict: Verdict
    digest: Tables  # with enough of the events to tell whether `check` has a finding
    steps: list[Integers]  # in each window
    findings: tuple[Finding, ...]


class _Shared(NamedTuple):
    arrays: RunArrays
    steps: RunSteps
    paused: bool  # some rank disabled its recording for a while
    signs: CallSignatures | None = None  # if the run has several windows
    tables: Tables | None = None  # if it has one, whose timeline then serves `check` too


class Pipeline:
    """The one driver of the analysis, for report, check, the monitor and the page.

    It finds the run's steps, cuts a large run into windows, builds each window's tables once, and
    has threads or Dask workers analyse them.
    """

    def __init__(
        self, tables: Tables, workers: Workers | None = None, window_events: int | None = None
    ) -> None:
        self.tables, self._window_events = tables, window_events
        self._given_workers = workers or Threads()
        self._paused = any(process.pause is not Pause.NEVER for process in tables.processes)
        self.parts = parts_of(tables)
        self.arrays = arrays_of(tables, self.parts)
        self.phases = Phases(tables)
        self.hypotheses: tuple[Hypothesis, ...] = ()

    @functools.cached_property
    def steps(self) -> RunSteps:
        tables = self.tables
        boundaries = find_boundaries(tables)
        counts = np.array([each.events for each in tables.store.index])
        marking = np.isin(np.arange(len(counts)), boundaries.process_index if boundaries else ())
        lead = int(((counts > 0) * (1 + marking)).argmax())
        is_read = counts[lead] > 0 and not (boundaries and boundaries.are_served)
        seen = self._read_lead(lead, boundaries) if is_read else None
        steps = find_steps(boundaries, lead, seen, is_done=tables.processes[lead].exit_code == 0)
        if not len(cuts := tables.idle_cuts):
            return steps
        offset_ns = tables.clock_offsets_ns(tables.processes[0])[steps.lead_process]
        places = steps.places_of(cuts[:, 0] - offset_ns + 1)  # a cut may begin as a step ends
        idle_s = np.bincount(places, cuts[:, 1] / 1e9, len(steps.steps) + 1)[:-1]
        # The ops with which a server hands a request out are no evaluation.
        between_s = steps.between_s * ((idle_s == 0) | (steps.source == "optimizer"))
        return dataclasses.replace(steps, idle_s=idle_s.astype(np.float64), between_s=between_s)

    def _read_lead(self, process_index: int, boundaries: StepBoundaries | None) -> LeadSteps:
        tables, is_lead = self.tables, np.arange(len(self.tables.processes)) == process_index

        def read(lead: Lead, low: int, high: int) -> LeadSteps:
            excerpt = tables.store.excerpt(is_lead * low, is_lead * high)
            [steps] = self._given_workers.map(steps_in, lead, [excerpt])
            return steps

        ranges = tables.ranges(slice(process_index, process_index + 1))
        lead = Lead(self.arrays, ranges, len(tables.idle_cuts) > 0, None, np.zeros(0, np.int64))
        if boundaries:
            ends_ns = boundaries.end_ns[boundaries.rows_of(process_index)]
            lead = lead._replace(source=boundaries.source, ends_ns=ends_ns)
        return read_lead(lead, tables.store.index[process_index], read)

    @functools.cached_property
    def windows(self) -> Windows:
        tables = self.tables
        tables.require_events()
        steps, lead = float(self.steps.count * self.steps.found), self.steps.lead_process
        if self.steps.source == "inferred":
            steps *= 1 + tables.processes[lead].dropped / tables.store.index[lead].events
        return Windows(tables, self.arrays, steps, self._given_workers, self._window_events)

    @functools.cached_property
    def _workers(self) -> Workers:
        """Those for the windows, of which only a few fit in memory at a time."""
        workers, events = self._given_workers, self.windows.events_in_each
        return workers.for_windows(events) if isinstance(workers, Threads) else workers

    def of_steps(
        self, steps: range | None, last: int | None, hypotheses: tuple[Hypothesis, ...] = ()
    ) -> "Pipeline":
        """The same, of only some steps, and with some what-ifs for the verdict to replay."""
        chosen = copy.copy(self)
        chosen.hypotheses = hypotheses
        chosen.windows, chosen.steps = self.windows, self.steps.choose(steps, last)
        return chosen

    def timeline(self, window: int = 0) -> Timeline:
        return Timeline(self.arrays, self.steps, self.windows[window])

    def diagnosed(self) -> Timeline:
        """The timeline that `check` needs: of a short run all ops, and of a long one a digest."""
        return self._of_digest(
            for_diagnosis(self.tables, self.arrays, self.parts, self._given_workers)
        )

    def _of_digest(self, digest: Tables) -> Timeline:
        window = Windows(digest, self.arrays, 0, InTurn(), NO_BOUND)[0]
        return Timeline(self.arrays, self.steps, dataclasses.replace(window, is_whole=False))

    def check(
        self,
        stuck_after_s: float = STUCK_AFTER_S,
        *,
        stacks: bool = False,
        timeline: Timeline | None = None,
    ) -> Check:
        """Finds hangs, mismatches and dead ranks. With `stacks`, it says where every rank is.

        A caller that already has a `timeline` of the whole run, or `diagnosed()`, passes it.
        """
        if not 0 < stuck_after_s < float("inf"):
            raise InputError(f"an op can't count as stuck after {stuck_after_s} seconds")
        if self.tables.log:
            return check_log(self.tables.log, self.tables.warnings, stuck_after_s)
        job = Job(self.tables, timeline or self.diagnosed())
        return check_job(job, stuck_after_s, stacks=stacks)

    def judge(self, timeline: Timeline) -> Verdict:
        """The verdict on slowdowns alone, from a timeline of the whole run."""
        actions = actions_of(timeline)
        table = tabulate(step_stats_of(timeline, actions), self.steps, paused=self._paused)
        return self._verdict(table, _graphs_of_run(timeline, actions, table))

    def _verdict(self, table: WorkTable, graphs: list[StepGraph]) -> Verdict:
        return judge(
            self.tables, self.arrays, self.steps, self.phases, table, graphs, self.hypotheses
        )

    def sum_up(self, tick: Callable[[int], None] = lambda windows: None) -> Outcome:
        tables = self.tables
        signs = None if len(self.windows) == 1 else signs_of(tables, self.parts, self.arrays)
        shared = _Shared(self.arrays, self.steps, self._paused, signs, None if signs else tables)
        # Work that follows the windows gets the memory that they have freed, if it is on a thread.
        local = self._workers if isinstance(self._workers, InTurn) else Threads()
        workers = self._workers if signs else local
        findings: tuple[Finding, ...] = ()
        digests, steps, graphs = Digests(tables, self.arrays, self._workers), [], []

        def summaries() -> Iterator[Summary]:
            nonlocal findings
            for summary, digest, graph, found in workers.map(_analyse, shared, self.windows):
                tick(1)
                steps.append(summary.sums["steps"].keys["step"])
                graphs.extend(graph)
                findings += found
                if digest is not None:
                    digests.add(digest)
                yield summary

        summary = merge(summaries())
        table = tabulate(summary.stats, self.steps, paused=self._paused)
        if len(self.windows) > 1:
            # Which steps are worth replaying is only known now, so those are read again.
            sample = choose_sample(table)
            bounds = span_bounds(sample, summary.stats, len(self.arrays.ranks))
            spans = (
                (
                    self.windows.between(*each),
                    Sample(*(column[sample.span == span] for column in sample)),
                )
                for span, each in zip(np.unique(sample.span), bounds, strict=True)
            )
            graphs += self._workers.map(_graph_of_span, (shared, table.process_indices), spans)
            tables = digests.excerpt(with_newest=False)
            if self.check(timeline=self._of_digest(tables)).findings:
                newest = self._of_digest(digests.excerpt(with_newest=True))
                findings = self.check(timeline=newest).findings
        [verdict] = local.map(self._verdict, table, [graphs])
        return Outcome(summary, verdict, tables, steps, findings)

    def only_steps(self, steps: range) -> Timeline:
        """It reads only the windows that have those steps, which are found by bisection."""
        if len(self.windows) == 1:
            return self.timeline()
        lows = np.full(len(self.arrays.ranks), NO_BOUND)
        highs, timeline_of = np.zeros_like(lows), functools.lru_cache(1)(self.timeline)

        def last_step(window: int) -> int:
            ops = timeline_of(window).ops
            return int(ops.step[ops.own].max(initial=-1))

        first = bisect.bisect_left(range(len(self.windows)), steps.start, key=last_step)
        for ops in (timeline_of(window).ops for window in range(first, len(self.windows))):
            # With the step before, from which the first one's gaps are measured.
            wanted = (ops.step >= steps.start - 1) & (ops.step < steps.stop)
            np.minimum.at(lows, ops.events.process_index[wanted], ops.events.number[wanted])
            np.maximum.at(highs, ops.events.process_index[wanted], ops.events.number[wanted] + 1)
            if ops.step[ops.own].min(initial=steps.stop) >= steps.stop:
                break
        timeline_of.cache_clear()
        return Timeline(
            self.arrays, self.steps, self.windows.between(np.minimum(lows, highs), highs)
        )


def _analyse(
    shared: _Shared, window: Window
) -> tuple[Summary, Digest | None, list[StepGraph], tuple[Finding, ...]]:
    """A window that is the whole run has its graph and findings, and any other its digest."""
    timeline = Timeline(shared.arrays, shared.steps, window)
    findings = check_job(Job(shared.tables, timeline)).findings if shared.tables else ()
    actions = actions_of(timeline)
    stats = step_stats_of(timeline, actions)
    graphs = []
    if window.is_whole:
        table = tabulate(stats, shared.steps, paused=shared.paused)
        graphs = _graphs_of_run(timeline, actions, table)
    del actions
    summary = summarise(timeline, stats, shared.steps, exact=window.is_whole)
    ops = timeline.ops
    digest = shared.signs and digest_of(ops.events, ops.matches, ops.own, shared.signs)
    return summary, digest, graphs, findings


def _graphs_of_run(timeline: Timeline, actions: Actions, table: WorkTable) -> list[StepGraph]:
    sample = choose_sample(table)
    return [graph_of(timeline, actions, sample, table.process_indices)] if len(sample.steps) else []


def _graph_of_span(context: tuple[_Shared, Integers], span: tuple[Window, Sample]) -> StepGraph:
    (shared, process_indices), (window, sample) = context, span
    timeline = Timeline(shared.arrays, shared.steps, window)
    return graph_of(timeline, actions_of(timeline), sample, process_indices)
