"""What `commlens.load` returns."""

import dataclasses
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import polars as pl

from commlens.analysis.hangs.check import STUCK_AFTER_S
from commlens.analysis.hangs.findings import Check
from commlens.analysis.job.attempts import find_attempts
from commlens.analysis.job.diagnosis import check_worlds
from commlens.analysis.job.event_steps import with_report_steps
from commlens.analysis.job.turns import Turns, find_turns, while_busy
from commlens.analysis.pipeline import Outcome, Pipeline
from commlens.analysis.stats.diff import Diff, compare
from commlens.analysis.stats.rank_steps import find_rank_steps
from commlens.analysis.stats.report import Report, check_key, report_of
from commlens.analysis.whatif.hypotheses import parse_hypotheses
from commlens.errors import InputError
from commlens.readers.bench.reader import read_bench
from commlens.readers.progress import showing_progress
from commlens.readers.sources import read_tables
from commlens.tables.job import Tables
from commlens.views.notebook import Page, run_text, text_html
from commlens.workers import Cluster, Threads, Workers

_LEAST_WINDOW = 1000  # events. A smaller window would be nearly all margins


class Run:
    """The records of one attempt of a job."""

    def __init__(
        self,
        tables: Tables,
        workers: Workers | None = None,
        window: int | None = None,
        paths: Sequence[str] = ("PATH",),
    ) -> None:
        self._paths = paths
        self._tables, self._workers, self._window = tables, workers, window
        self._outcomes: dict[object, Outcome] = {}

    def __repr__(self) -> str:
        return run_text(self._tables, self._paths)

    def _repr_html_(self) -> str:
        return text_html(repr(self))

    @cached_property
    def _as_recorded(self) -> Pipeline:
        return Pipeline(self._tables, self._workers, self._window)

    @cached_property
    def _turns(self) -> Turns:
        return find_turns(self._tables)

    @cached_property
    def _whole(self) -> Pipeline:
        """For judging steps, and so without the time in which the world had no work."""
        self._tables.require_events()
        busy = while_busy(self._tables, self._turns)
        return (
            self._as_recorded
            if busy is self._tables
            else Pipeline(busy, self._workers, self._window)
        )

    def _analysed(
        self, steps: range | None, last: int | None, what_if: str | Sequence[str] = ()
    ) -> tuple[Pipeline, Outcome]:
        hypotheses = parse_hypotheses(what_if)
        analysis = self._whole.of_steps(steps, last, hypotheses)
        if (chosen := (analysis.steps.chosen, hypotheses)) not in self._outcomes:
            with showing_progress("Analysing", lambda: len(analysis.windows)) as tick:
                self._outcomes[chosen] = analysis.sum_up(tick)
        return analysis, self._outcomes[chosen]

    @cached_property
    def events(self) -> pl.DataFrame:
        """A row per event, by world, by rank and then oldest first."""
        worlds = self._tables, *self._tables.other_worlds
        return pl.concat(with_report_steps(each).events() for each in worlds)

    @cached_property
    def steps(self) -> pl.DataFrame:
        """A row per step and rank, with the parts of `commlens.metrics()` that add up to `step_s`.

        `waiting_s` is how much of the exposed communication was waiting for other ranks.
        """
        return find_rank_steps(self._whole)

    @property
    def ranges(self) -> pl.DataFrame:
        """The ranges that torch and the job named with `record_function`, as they ended."""
        return self._tables.ranges()

    @property
    def phases(self) -> pl.DataFrame:
        """When each rank loaded a batch, and ran its forward, backward and optimizer."""
        return self._tables.phases()

    @property
    def optimizer_steps(self) -> pl.DataFrame:
        """What each step of an optimizer updated, and what was communicated since the last."""
        return self._tables.step_summaries()

    @property
    def progress(self) -> pl.DataFrame:
        """How far NCCL got on each channel and with each peer. Empty without the NCCL plugin."""
        return self._tables.progress

    @property
    def warnings(self) -> tuple[str, ...]:
        """Files that were left out, and why; other attempts that there are."""
        return self._tables.warnings

    def report(
        self,
        by: str = "op",
        baseline: str | os.PathLike[str] | None = None,
        *,
        steps: range | None = None,
        last: int | None = None,
        what_if: str | Sequence[str] = (),
    ) -> Report:
        """With `by` as any key of `commlens report --by` but op, it also has a `breakdown`.

        It is of the whole run, or of some `steps`, or of the `last` few. `what_if` takes
        changes to replay the job with, such as "bandwidth=2".
        """
        check_key(by)
        bench = None if baseline is None else read_bench(Path(baseline))  # before the long part
        analysis, outcome = self._analysed(steps, last, what_if)
        if self._tables.other_worlds or self._whole is not self._as_recorded:
            outcome = outcome._replace(findings=self._check.findings)
        attempts = find_attempts(analysis.tables, analysis.steps, outcome.findings, STUCK_AFTER_S)
        report = dataclasses.replace(
            report_of(analysis, outcome, by),
            worlds=self._turns.worlds,
            iterations=self._turns.iterations,
            iteration_s=self._turns.iteration_s,
            **attempts._asdict(),
        )
        return report if bench is None else report.against(bench)

    def page(
        self,
        by: str = "op",
        baseline: str | os.PathLike[str] | None = None,
        *,
        steps: range | None = None,
        last: int | None = None,
        what_if: str | Sequence[str] = (),
    ) -> Page:
        """The report, and the same as one HTML file, which a notebook shows inline."""
        from commlens.analysis.overview.building import build_overview
        from commlens.views.html.page import page_html

        report = self.report(by, baseline, steps=steps, last=last, what_if=what_if)
        with showing_progress("Drawing the page"):
            overview = build_overview(*self._analysed(steps, last, what_if), report)
            return Page(report, page_html(report, overview, self._paths))

    def check(self, stuck_after_s: float = STUCK_AFTER_S, *, stacks: bool = False) -> Check:
        """Hangs, mismatches and dead ranks, as they were when the run was loaded.

        With `stacks`, it also says where every rank is.
        """
        with showing_progress("Comparing the ranks"):
            check = check_worlds(self._as_recorded, stuck_after_s, stacks=stacks)
            if not (self._tables.earlier_attempts or self._tables.later_attempts):
                return check
            attempts = find_attempts(
                self._whole.tables, self._whole.steps, check.findings, stuck_after_s
            )
            return dataclasses.replace(check, **attempts._asdict())

    @cached_property
    def _check(self) -> Check:
        return check_worlds(self._as_recorded, STUCK_AFTER_S)

    def diff(self, later: "Run", threshold_percent: float | None = None) -> Diff:
        return compare(self.report(), later.report(), threshold_percent)


def open_run(
    paths: Sequence[str | os.PathLike[str]],
    attempt: int | None,
    scheduler: str | None,
    window: int | None,
    *,
    lazy: bool,
    newest: int | None = None,
    in_own_command: bool = False,
    world: str | None = None,
) -> Run:
    """As `commlens.load`. With `newest`, only about that many events are read."""
    if window is not None and window < _LEAST_WINDOW:
        raise InputError(f"a window of {window:,} events is below the least, {_LEAST_WINDOW:,}")
    workers = Threads(in_own_command) if scheduler is None else Cluster(scheduler)
    tables = read_tables(paths, attempt, newest, workers if lazy or scheduler else None, world)
    return Run(tables, workers, window, [os.fspath(path) for path in paths])
