"""The difference between two runs, for the terminal."""

from collections.abc import Callable

from commlens.analysis.report.building import SCREEN_ROWS
from commlens.analysis.report.diff import Change, Diff, OpChange
from commlens.views.text import columns_text, omitted_text, warning_lines
from commlens.wording import ranks_text, size_text, time_text

_HEAD = ["op", "group", "size", "count", "wait", "transfer"]


def diff_text(diff: Diff) -> str:
    opening = [_headline(diff)]
    for verb, ours, theirs in (
        ("Newly late", diff.stragglers_after, diff.stragglers_before),
        ("No longer late", diff.stragglers_before, diff.stragglers_after),
    ):
        if ranks := sorted(set(ours) - set(theirs)):
            opening.append(f"{verb}: {ranks_text(ranks)}.")
    parts = ["\n".join(opening)]
    if diff.ops:
        lines = [columns_text(_HEAD, [_cells(op) for op in diff.ops[:SCREEN_ROWS]], left=2)]
        if len(diff.ops) > SCREEN_ROWS:
            lines.append(omitted_text(len(diff.ops) - SCREEN_ROWS, "row"))
        if diff.measure == "step":
            lines.append("Counts are per step.")
        parts.append("\n".join(lines))
    if diff.warnings:
        parts.append("\n".join(warning_lines(diff.warnings)))
    return "\n\n".join(parts)


def _headline(diff: Diff) -> str:
    time_s = diff.time_s
    if time_s.percent is None:
        return "The runs have no times to compare."
    subject = "A step takes" if diff.measure == "step" else "Communication takes, per rank,"
    change = f"{abs(time_s.percent):,.1f}% {'more' if time_s.percent >= 0 else 'less'}"
    sentence = (
        f"{subject} {time_text(time_s.after)} in B, {change} than A's {time_text(time_s.before)}"
    )
    if diff.threshold_percent is None:
        return f"{sentence}."
    side = "over" if diff.regressed else "within"
    return f"{sentence}: {side} the threshold of {diff.threshold_percent:g}%."


def _cells(op: OpChange) -> list[str]:
    return [
        op.op,
        op.group or "-",
        size_text(op.bytes),
        _pair(op.count, lambda count: f"{count or 0:,.4g}"),
        _pair(op.wait_s, time_text),
        _pair(op.transfer_s, time_text),
    ]


def _pair(change: Change, text: Callable[[float | None], str]) -> str:
    return " -> ".join(dict.fromkeys([text(change.before), text(change.after)]))
