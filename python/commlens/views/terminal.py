"""A report for the terminal: the answer in a sentence, then the evidence."""

from commlens.analysis.ops import OpRow
from commlens.analysis.report import Report
from commlens.views.text import UPPER_BOUND_NOTE, columns_text, printable, timed_text
from commlens.wording import plural, size_text, time_text

_ROWS = 20
_HEAD = ["op", "backend", "group", "dtype", "ranks", "size", "count", "mean", "max", "total"]


def report_text(report: Report) -> str:
    parts = [printable(_headline(report))]
    if shown := report.ops[:_ROWS]:
        lines = [columns_text(_HEAD, [_cells(row) for row in shown], left=4)]
        if rest := report.ops[_ROWS:]:
            count = plural(sum(row.count for row in rest), "operation")
            lines.append(f"... and {count} in {plural(len(rest), 'more row')}; --json has all.")
        lines.append("\nTimes are per rank, from launch to end: they include waiting for others.")
        if any(row.upper_bound for row in shown):
            lines.append(UPPER_BOUND_NOTE)
        parts.append("\n".join(lines))
    if report.warnings:
        parts.append("\n".join(f"warning: {printable(warning)}" for warning in report.warnings))
    return "\n\n".join(parts)


def _headline(report: Report) -> str:
    ranks = plural(report.world_size, "rank")
    if len(report.ranks) < report.world_size:
        ranks = f"{len(report.ranks):,} of {ranks}"
    if not report.ops:
        return f"No communication was recorded on {ranks}."
    sentence = f"{ranks} ran {plural(sum(row.count for row in report.ops), 'operation')}"
    if report.steps:
        sentence += f" in {plural(report.steps.count, 'step')}"
        if report.steps.mean_s is not None:
            sentence += f" of {time_text(report.steps.mean_s)}"
    top = report.ops[0]
    if top.total_duration_s is None:
        return f"{sentence}."
    size = f" of {size_text(top.bytes)}" if top.bytes else ""
    total = f"{'at most ' if top.upper_bound else ''}{time_text(top.total_duration_s)}"
    return (
        f"{sentence}. The most time, {total}, went to {top.op}{size} on {top.group or 'a group'}."
    )


def _cells(row: OpRow) -> list[str]:
    times = (row.duration_s, row.max_duration_s, row.total_duration_s)
    return [
        row.op,
        row.backend,
        row.group or "-",
        row.dtype or "-",
        str(row.group_size or "-"),
        size_text(row.bytes),
        f"{row.count:,}",
        *(timed_text(seconds, upper_bound=row.upper_bound) for seconds in times),
    ]
