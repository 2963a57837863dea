"""A report as one page that needs no network."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from commlens.analysis.report.building import Report
from commlens.analysis.report.overview import Overview
from commlens.views.charts import charts_of
from commlens.views.diagnosis import finding_line
from commlens.views.terminal import summary_lines
from commlens.views.text import printable
from commlens.views.verdict import findings
from commlens.wording import numbers_text, ranks_text, rate_text, share_text, size_text, time_text

MAX_ROWS, _MAX_WARNINGS, _MAX_TEXT = 1000, 50, 500


class Cell(NamedTuple):
    text: str
    figure: float | None = None  # to sort by


class Table(NamedTuple):
    title: str
    head: Sequence[str]
    rows: list[list[Cell]]
    total: int


def page_html(report: Report, overview: Overview) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("page")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["shown"] = lambda text: printable(text[:_MAX_TEXT])
    return environment.get_template("report.html").render(
        report=report,
        overview=overview,
        findings=[*map(finding_line, report.findings), *findings(report)],
        summary=list(summary_lines(report)),
        warnings=report.warnings[:_MAX_WARNINGS],
        charts=charts_of(report, overview),
        shown_ranks=overview.events["process"].n_unique(),
        tables=[table for table in _tables(report) if table.rows],
        plotly=Markup(get_plotlyjs()),
    )


def _text(value: str | None) -> Cell:
    return Cell(value or "-")


def _count(value: int | None) -> Cell:
    return Cell("-" if value is None else f"{value:,}", value)


def _time(seconds: float | None) -> Cell:
    return Cell(time_text(seconds), seconds)


def _size(size_bytes: float | None) -> Cell:
    return Cell(size_text(None if size_bytes is None else round(size_bytes)), size_bytes)


def _rate(spread: Any) -> Cell:
    return Cell(rate_text(spread and spread.p50), spread and spread.p50)


def _baseline_share(row: Any) -> Cell:
    return Cell(share_text(row.baseline_share), row.baseline_share)


def _table(title: str, items: Sequence[Any], **columns: Callable[[Any], Cell]) -> Table:
    rows = [[cell(item) for cell in columns.values()] for item in items[:MAX_ROWS]]
    return Table(title, [name.replace("_", " ") for name in columns], rows, len(items))


def _tables(report: Report) -> Iterable[Table]:
    yield _table(
        "Slowdowns",
        report.slowdowns,
        kind=lambda row: _text(row.kind),
        ranks=lambda row: _text(ranks_text(row.ranks) if row.ranks else None),
        cost=lambda row: _time(row.cost_s),
        step_without_it=lambda row: _time(row.expected_step_s),
        mostly=lambda row: _text(row.causes[0].text if row.causes else None),
        op=lambda row: _text(row.op),
        line=lambda row: _text(os.path.basename(row.user_site or row.site or "")),
        when=lambda row: _text(numbers_text("step", row.steps) if row.steps else None),
    )
    yield _table(
        "Stragglers",
        report.stragglers,
        rank=lambda row: _count(row.rank),
        delay=lambda row: _time(row.delay_s),
        before=lambda row: _text(row.op),
        group=lambda row: _text(row.group),
        line=lambda row: _text(os.path.basename(row.user_site or row.site or "")),
        when=lambda row: _text(numbers_text("step", row.steps) if row.steps else None),
        step_without_it=lambda row: _time(row.expected_step_s),
    )
    yield _table(
        "Slow groups",
        report.slow_groups,
        group=lambda row: _text(row.group),
        members=lambda row: _text(ranks_text(row.ranks)),
        op=lambda row: _text(row.op),
        size=lambda row: _size(row.bytes),
        transfer=lambda row: _time(row.transfer_s),
        in_like_groups=lambda row: _time(row.others_transfer_s),
    )
    yield _table(
        "Operations",
        report.ops,
        op=lambda row: _text(row.op),
        group=lambda row: _text(row.group),
        ranks=lambda row: _count(row.group_size),
        dtype=lambda row: _text(row.dtype),
        size=lambda row: _size(row.bytes),
        count=lambda row: _count(row.count),
        total=lambda row: _time(row.total_duration_s),
        duration=lambda row: _time(row.duration_s),
        wait=lambda row: _time(row.wait_s),
        queue=lambda row: _time(row.queue_s),
        transfer=lambda row: _time(row.transfer_s),
        busbw=lambda row: _rate(row.busbw_bytes_per_s),
        raw_busbw=lambda row: _rate(row.raw_busbw_bytes_per_s),
        **({"of_baseline": _baseline_share} if report.has_baseline else {}),
    )
    yield _table(
        "The whole run, with the events that are gone",
        report.totals if report.dropped else (),
        op=lambda row: _text(row.op),
        group=lambda row: _text(row.group),
        ranks=lambda row: _count(row.group_size),
        count=lambda row: _count(row.count),
        bytes_per_rank=lambda row: _size(row.bytes),
        duration=lambda row: _time(row.duration_s),
        total=lambda row: _time(row.total_duration_s),
    )
    yield _table(
        f"By {report.by}, per rank",
        report.breakdown,
        **{report.by: lambda row: _count(row.key) if report.by == "step" else _text(row.key)},
        ops=lambda row: _count(row.count),
        size=lambda row: _size(row.bytes),
        wait=lambda row: _time(row.wait_s),
        transfer=lambda row: _time(row.transfer_s),
        blocked=lambda row: _time(row.blocked_s),
        overlapped=lambda row: _time(row.overlapped_s),
    )
