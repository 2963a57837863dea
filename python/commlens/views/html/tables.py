"""The page's tables. Every column says what it means."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from commlens.analysis.stats.ops import OpRow
from commlens.analysis.stats.report import Report
from commlens.views.terminal import busbw_text, exposed_text
from commlens.views.text import timed_text
from commlens.wording import ranks_text, share_text, size_text

_MOST_ROWS = 1000  # a browser lays out longer tables slowly

MEANINGS = {
    "op": "the kind of collective or message",
    "group": "the process group's label",
    "ranks": "how many ranks the group has",
    "dtype": "the tensors' type",
    "size": "the whole array of one op",
    "count": "how often it ran; a collective counts once, however many ranks took part",
    "total": "its time on one rank over the run; ops in flight together each count in full",
    "duration": "the mean time from its start to its end, on one rank. <= means that the end was "
    "only seen later, as when the caller came to wait",
    "wait": "the part of that until the last rank had come, or for a send or recv its one peer",
    "queue": "the part spent behind other ops of the group",
    "transfer": "the part spent moving its own bytes, of the ops whose end was seen at once",
    "exposed": "the share of its time that neither compute nor an earlier op hid",
    "busbw": "bus bandwidth, as nccl-tests has it: the median rate on a rank's link during the "
    "transfer. >= means that it is over the whole duration, waiting included",
    "of baseline": "busbw as a share of the baseline's for that op and size",
    "rank": "the global rank",
    "extra compute": "beyond that of ranks which run the same ops, summed over the run",
    "before": "the op that it came late to",
    "line": "where your code made the call",
    "step without it": "the mean step, had its slowdown been fixed",
    "members": "the group's ranks",
    "in like groups": "the same transfer's time in other groups",
    "bytes": "for one rank, over the run or per step",
    "ops": "how many operations",
    "waited": "time blocked while another rank had yet to come, for one rank",
    "in transfer": "time with an op in flight and every rank there, for one rank",
    "blocked": "time in which the caller was held up, for one rank",
    "overlapped": "time with an op in flight and compute going on beside it, for one rank",
}


class Cell(NamedTuple):
    """One cell of a table on the page."""

    text: str
    figure: float | None = None  # to sort by


class Table(NamedTuple):
    """One table on the page, with the terms that explain its columns."""

    title: str
    head: dict[str, str]  # with each column's meaning
    rows: list[list[Cell]]
    total: int


def _text(value: str | None) -> Cell:
    return Cell(value or "-")


def _count(value: float | None) -> Cell:
    return Cell("-" if value is None else f"{value:,}", value)


def _time(seconds: float | None, *, upper_bound: bool = False) -> Cell:
    return Cell(timed_text(seconds, upper_bound=upper_bound), seconds)


def _size(size_bytes: float | None) -> Cell:
    return Cell(size_text(None if size_bytes is None else round(size_bytes)), size_bytes)


def _busbw(row: OpRow) -> Cell:
    spread = row.busbw_bytes_per_s or row.raw_busbw_bytes_per_s
    return Cell(busbw_text(row), spread.p50 if spread else None)


def _exposed(row: OpRow) -> Cell:
    text = exposed_text(row)
    return Cell(text, None if text == "-" else (row.exposed_s or 0) / (row.total_duration_s or 1))


def _table(title: str, items: Sequence[Any], **columns: Callable[[Any], Cell]) -> Table:
    names = (name.replace("_", " ") for name in columns)
    head = {name: MEANINGS.get(name, "what the row sums up") for name in names}
    rows = [[cell(item) for cell in columns.values()] for item in items[:_MOST_ROWS]]
    return Table(title, head, rows, len(items))


def tables_of(report: Report) -> Iterator[Table]:
    bounded = {(row.op, row.group) for row in report.ops if row.upper_bound}
    yield _table(
        "Operations",
        report.ops,
        op=lambda row: _text(row.op),
        group=lambda row: _text(row.group),
        ranks=lambda row: _count(row.group_size),
        dtype=lambda row: _text(row.dtype),
        size=lambda row: _size(row.bytes),
        count=lambda row: _count(row.count),
        total=lambda row: _time(row.total_duration_s, upper_bound=row.upper_bound),
        duration=lambda row: _time(row.duration_s, upper_bound=row.upper_bound),
        wait=lambda row: _time(row.wait_s),
        queue=lambda row: _time(row.queue_s),
        transfer=lambda row: _time(row.transfer_s),
        exposed=_exposed,
        busbw=_busbw,
        **(
            {"of_baseline": lambda row: Cell(share_text(row.baseline_share), row.baseline_share)}
            if report.has_baseline
            else {}
        ),
    )
    yield _table(
        "Stragglers",
        report.stragglers,
        rank=lambda row: _count(row.rank),
        extra_compute=lambda row: _time(row.delay_s),
        before=lambda row: _text(row.op),
        group=lambda row: _text(row.group),
        line=lambda row: _text(os.path.basename(row.user_site or row.site or "")),
        step_without_it=lambda row: _time(row.expected_step_s),
    )
    yield _table(
        "Groups on a slow link",
        report.slow_groups,
        group=lambda row: _text(row.group),
        members=lambda row: _text(ranks_text(row.ranks)),
        op=lambda row: _text(row.op),
        size=lambda row: _size(row.bytes),
        transfer=lambda row: _time(row.transfer_s),
        in_like_groups=lambda row: _time(row.others_transfer_s),
    )
    yield _table(
        "The whole run, with the events that are gone",
        report.totals if report.dropped else (),
        op=lambda row: _text(row.op),
        group=lambda row: _text(row.group),
        ranks=lambda row: _count(row.group_size),
        count=lambda row: _count(row.count),
        bytes=lambda row: _size(row.bytes),
        duration=lambda row: _time(row.duration_s, upper_bound=(row.op, row.group) in bounded),
        total=lambda row: _time(row.total_duration_s, upper_bound=(row.op, row.group) in bounded),
    )
    key = {"step": _count, "rank": _count}.get(report.by, _text)
    per_step = ", per step" * any(row.per_step for row in report.breakdown)
    yield _table(
        f"By {report.by.replace('_', ' ')}{per_step}",
        [(row.key, row.per_step or row) for row in report.breakdown],
        **{report.by: lambda row: key(row[0])},
        ops=lambda row: _count(round(row[1].count, 2)),
        bytes=lambda row: _size(row[1].bytes),
        waited=lambda row: _time(row[1].wait_s),
        in_transfer=lambda row: _time(row[1].transfer_s),
        blocked=lambda row: _time(row[1].blocked_s),
        overlapped=lambda row: _time(row[1].overlapped_s),
    )
