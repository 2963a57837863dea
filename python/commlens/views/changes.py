"""The difference between two runs, for the terminal."""

from collections.abc import Callable, Iterator

from commlens.analysis.stats.diff import Change, Diff, OpChange, OpTotalChange
from commlens.analysis.stats.report import SCREEN_ROWS
from commlens.views.text import columns_text, omitted_text, printable, warning_lines
from commlens.wording import share_text, size_text, time_text

_HEAD = ["op", "group", "size", "count", "time", "exposed", "wait", "transfer"]
_TOTAL_HEAD = ["op", "group", "count", "bytes", "time", "exposed"]
_NOTABLE_SHARE = 0.01  # of a step


def diff_text(diff: Diff) -> str:
    opening = [_headline(diff), *_budget_lines(diff), *_step_lines(diff), *_overlap_lines(diff)]
    opening += [f"New in B: {each.message}" for each in diff.slowdowns_came]
    opening += [f"Gone in B: {each.message}" for each in diff.slowdowns_went]
    parts = ["\n".join(map(printable, opening))]
    if len(diff.op_totals) < len(diff.ops):
        cells = [_total_cells(each) for each in diff.op_totals[:SCREEN_ROWS]]
        parts.append(_table(_TOTAL_HEAD, cells))
    if diff.ops:
        lines = [_table(_HEAD, [_cells(op) for op in diff.ops[:SCREEN_ROWS]])]
        if len(diff.ops) > SCREEN_ROWS:
            lines.append(omitted_text(len(diff.ops) - SCREEN_ROWS, "row"))
        if diff.measure == "step":
            lines.append(
                "Counts, bytes, time and exposed time are per step, without start-up and warm-up."
            )
        parts.append("\n".join(lines))
    if diff.warnings:
        parts.append("\n".join(warning_lines(diff.warnings)))
    return "\n\n".join(parts)


def _headline(diff: Diff) -> str:
    time_s = diff.time_s
    if time_s.percent is None:
        return "The runs have no times to compare."
    subject = "Step time is" if diff.measure == "step" else "Communication takes, per rank,"
    change = f"{abs(time_s.percent):,.1f}% {'more' if time_s.percent >= 0 else 'less'}"
    sentence = (
        f"{subject} {time_text(time_s.after)} in B, {change} than A's {time_text(time_s.before)}"
    )
    if diff.threshold_percent is None:
        return f"{sentence}."
    side = "over" if diff.regressed else "within"
    side = f"per microbatch, {side}" if diff.threshold_on == "microbatch_s" else side
    return f"{sentence}: {side} the threshold of {diff.threshold_percent:g}%."


def _budget_lines(diff: Diff) -> Iterator[str]:
    """The parts that changed, which add up to the step's change but for the small ones."""
    least_s = _NOTABLE_SHARE * max(diff.time_s.before or 0, diff.time_s.after or 0)
    rows = [
        [
            f"{each.part} on {each.group}" if each.group else each.part,
            _pair(each.time_s, time_text),
            f"{'+' if moved_s > 0 else '-'}{time_text(abs(moved_s))}",
        ]
        for each in diff.budget[:SCREEN_ROWS]
        if abs(moved_s := (each.time_s.after or 0) - (each.time_s.before or 0)) >= least_s
    ]
    if rows:
        table = columns_text(["part", "per step", "change"], rows, left=1)
        yield from (f"  {line}" for line in table.split("\n"))
    elif diff.budget:
        yield f"No part of the step changed by {_NOTABLE_SHARE:.0%} of it."


def _step_lines(diff: Diff) -> Iterator[str]:
    if diff.microbatches and diff.microbatches.percent and diff.microbatch_s and diff.total_s:
        yield (
            f"The step itself changed: its microbatches went from {diff.microbatches.before:g} to "
            f"{diff.microbatches.after:g}. A microbatch takes {_change_text(diff.microbatch_s)}, "
            f"and all steps {_change_text(diff.total_s)}."
        )
    elif diff.step_changed:
        yield "The step itself changed: its ops move another amount of data."
    if (between_s := diff.between_s) and diff.median_s:
        moved_s = abs((between_s.after or 0) - (between_s.before or 0))
        if moved_s >= _NOTABLE_SHARE * (diff.time_s.before or 0):
            yield (
                f"The time between steps is {_pair(between_s, time_text)} per step. "
                f"The median step takes {_change_text(diff.median_s)}."
            )


def _overlap_lines(diff: Diff) -> Iterator[str]:
    hidden, exposed_s = diff.hidden_share, diff.exposed_s
    if hidden and hidden.before is not None and hidden.after is not None:
        way = "rose" if hidden.after > hidden.before else "fell"
        before, after = share_text(hidden.before), share_text(hidden.after)
        change = f"stayed at {after}" if before == after else f"{way} from {before} to {after}"
        yield f"Overlap {change} of the GPU's communication."
    overlaps = diff.overlapped_s and (diff.overlapped_s.before or diff.overlapped_s.after)
    if overlaps and exposed_s and exposed_s.percent is not None:
        yield f"Exposed communication is {_change_text(exposed_s)} per step."


def _table(head: list[str], rows: list[list[str]]) -> str:
    """Without the columns that are empty, and the exposed time where that is all the time."""
    columns = dict(zip(head, zip(*rows, strict=True), strict=True))
    if columns["exposed"] == columns["time"]:
        del columns["exposed"]
    shown = {name: cells for name, cells in columns.items() if name == "group" or {*cells} != {"-"}}
    return columns_text(list(shown), list(zip(*shown.values(), strict=True)), left=2)


def _change_text(change: Change) -> str:
    return f"{_pair(change, time_text)} ({change.percent or 0:+,.1f}%)"


def _total_cells(total: OpTotalChange) -> list[str]:
    return [
        total.op,
        total.group or "-",
        _pair(total.count, _count_text),
        _pair(total.bytes, lambda size_bytes: size_text(round(size_bytes or 0))),
        _pair(total.total_duration_s, time_text),
        _pair(total.exposed_s, time_text),
    ]


def _count_text(count: float | None) -> str:
    return f"{count or 0:,.4g}"


def _cells(op: OpChange) -> list[str]:
    return [
        op.op,
        op.group or "-",
        size_text(op.bytes),
        _pair(op.count, _count_text),
        _pair(op.total_duration_s, time_text),
        _pair(op.exposed_s, time_text),
        _pair(op.wait_s, time_text),
        _pair(op.transfer_s, time_text),
    ]


def _pair(change: Change | None, text: Callable[[float | None], str]) -> str:
    if change is None:
        return "-"
    return " -> ".join(dict.fromkeys([text(change.before), text(change.after)]))
