"""A step's budget, as the few rows that people read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from commlens.analysis.stats.report import Report
from commlens.analysis.whatif.findings import BudgetPart
from commlens.views.text import columns_text
from commlens.wording import share_text, time_text

_COMPUTE = ("forward", "backward", "optimizer", "other")
OF_GROUPS = {"communication": "transfer", "waiting": "waiting"}
_MOST_GROUPS = 6  # a mesh has no more dimensions, and further groups share one row
_MOST_STAGES = 8  # rows. Of a longer pipeline the first and the last are shown.
_OTHER_GROUPS, _UNKNOWN_GROUPS = "other groups", "unknown groups"
_LEAST_DETAIL = 0.005  # of a row, since less would not show in its three digits
_MEANINGS = {
    "data": "waiting for a batch",
    "bubble": "waiting for other stages",
    "between": "evaluation, logging and checkpoints",
    "idle": "no request, or another world's turn",
}
_LARGEST = {"data": "data loading", "bubble": "the pipeline bubble", "between": "between steps"}


class Row(NamedTuple):
    """Compute, a parallel dimension, or a part that stands alone."""

    name: str
    times_s: dict[str, float]  # by part

    @property
    def time_s(self) -> float:
        return sum(self.times_s.values())

    @property
    def is_group(self) -> bool:
        return any(part in OF_GROUPS for part in self.times_s)


def rows_of(budget: Sequence[BudgetPart]) -> list[Row]:
    """They add up to the step, and the dimensions that cost most come first."""
    totals_s: dict[str, float] = defaultdict(float)
    for each in budget:
        if each.part in OF_GROUPS:
            totals_s[each.dimension or _UNKNOWN_GROUPS] += each.time_s
    groups = sorted(totals_s, key=lambda name: -totals_s[name])
    if len(groups) > _MOST_GROUPS:
        groups = [*groups[: _MOST_GROUPS - 1], _OTHER_GROUPS]
    keys = [(name, False) for name in ("data", "compute", "bubble")]
    keys += [*((name, True) for name in groups), ("between", False), ("idle", False)]
    rows = {key: Row(key[0], defaultdict(float)) for key in keys}
    for each in budget:
        if each.part in OF_GROUPS:
            name = each.dimension or _UNKNOWN_GROUPS
            key = name if name in groups else _OTHER_GROUPS, True
        else:
            key = "compute" if each.part in _COMPUTE else each.part, False
        rows[key].times_s[each.part] += each.time_s
    return [row for row in rows.values() if row.times_s]


def largest_text(budget: Sequence[BudgetPart]) -> str:
    rows = rows_of(budget)
    row = max(rows, key=lambda row: row.time_s)
    what = f"communication on {row.name}" if row.is_group else _LARGEST.get(row.name, row.name)
    return f"{share_text(row.time_s / sum(each.time_s for each in rows))} of it is {what}."


def detail_text(row: Row, report: Report) -> str:
    if row.is_group and not report.budget_splits_waits:
        return "transfer or waiting, as not all ranks are on record"
    if row.name == "bubble" and report.pipeline:
        return report.pipeline
    if list(row.times_s) == ["other"]:
        return "in no phase that is on record"
    if row.is_group or row.name == "compute":
        return ", ".join(
            f"{OF_GROUPS.get(part, part)} {time_text(time_s)}"
            for part, time_s in row.times_s.items()
            if time_s >= _LEAST_DETAIL * row.time_s
        )
    return _MEANINGS[row.name]


def budget_lines(report: Report) -> Iterator[str]:
    rows = rows_of(report.budget)
    step_s = sum(row.time_s for row in rows)
    names = columns_text([""], [[row.name] for row in rows], left=1).split("\n")[1:]
    details = [detail_text(row, report) for row in rows]
    widths = [max(map(len, each), default=0) for each in (names, details)]
    for row, name, detail in zip(rows, names, details, strict=True):
        figures = f"{time_text(row.time_s):>8}  {share_text(row.time_s / step_s):>4}"
        yield f"{name:{widths[0]}}   {detail:{widths[1]}}  {figures}"
    if report.stage_budgets:
        yield ""
        yield from _stage_lines(report)


def _stage_lines(report: Report) -> Iterator[str]:
    stages, half = report.stage_budgets, _MOST_STAGES // 2
    shown = stages if len(stages) <= _MOST_STAGES else stages[:half] + stages[-half:]
    parts = list(dict.fromkeys(each.part for each in report.budget))
    cells = [
        [str(stage.stage)]
        + [
            time_text(sum(each.time_s for each in stage.budget if each.part == part))
            for part in parts
        ]
        for stage in shown
    ]
    head = ["stage", *(OF_GROUPS.get(part, part) for part in parts)]
    yield from columns_text(head, cells, left=1).split("\n")
    if len(shown) < len(stages):
        yield f"These are {len(shown)} of {len(stages):,} stages; --json has all."


def budget_text(budget: Sequence[BudgetPart]) -> str:
    """In one line, for a live job."""
    return ", ".join(f"{row.name} {time_text(row.time_s)}" for row in rows_of(budget))
