"""What `commlens.load` returns."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import polars as pl

from commlens.analysis.diagnosis.check import STUCK_AFTER_S, check_job
from commlens.analysis.diagnosis.findings import Check
from commlens.analysis.diff import Diff, compare
from commlens.analysis.overview import build_overview
from commlens.analysis.report import Report, build_report, report_of
from commlens.analysis.stragglers import find_stragglers
from commlens.analysis.timeline import build_timeline
from commlens.readers.bench_file import read_bench
from commlens.tables import Tables


class Run:
    """The records of one attempt of a job."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    @cached_property
    def events(self) -> pl.DataFrame:
        """A row per event, by rank and then oldest first."""
        return self._tables.events()

    @property
    def progress(self) -> pl.DataFrame:
        """How far NCCL got on each channel and with each peer. Empty without the NCCL plugin."""
        return self._tables.progress

    @property
    def warnings(self) -> tuple[str, ...]:
        """Files that were left out, and why; other attempts that there are."""
        return self._tables.warnings

    def report(self, by: str = "op", baseline: str | os.PathLike[str] | None = None) -> Report:
        """With `by` as group, site, region or step, it also has a `breakdown`."""
        return _against(baseline)(build_report(self._tables, by))

    def page(
        self, by: str = "op", baseline: str | os.PathLike[str] | None = None
    ) -> tuple[Report, str]:
        """The report, and the same as one HTML file that needs no network."""
        from commlens.views.html import page_html

        timeline = build_timeline(self._tables)
        verdict = find_stragglers(timeline)
        report = _against(baseline)(report_of(self._tables, timeline, verdict, by))
        durations = (
            timeline.iterations.durations
            if timeline.iterations
            else pl.DataFrame(schema={"step": pl.Int64, "step_s": pl.Float64})
        )
        return report, page_html(
            report, build_overview(report, verdict.grid, durations, timeline.events)
        )

    def check(self, stuck_after_s: float = STUCK_AFTER_S) -> Check:
        """Hangs, mismatches and dead ranks, as they were when the run was loaded."""
        return check_job(self._tables, stuck_after_s)

    def diff(self, later: "Run", threshold_percent: float | None = None) -> Diff:
        return compare(self.report(), later.report(), threshold_percent)


def _against(baseline: str | os.PathLike[str] | None) -> Callable[[Report], Report]:
    """Reads the file first, so that a bad one is refused before the long part."""
    bench = None if baseline is None else read_bench(Path(baseline))
    return lambda report: report if bench is None else report.against(bench)
