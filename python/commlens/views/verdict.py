"""The first lines of a report: the few things that would speed the job up, the largest first."""

from collections.abc import Iterator, Sequence

from commlens.analysis.stats.report import Report
from commlens.analysis.whatif.findings import Slowdown
from commlens.views.budget import largest_text
from commlens.wording import size_text, time_text

NO_STRAGGLER = "There is no straggler."
_LISTED = 3  # slowdowns, so that the tables still fit on the screen


def coverage(report: Report) -> str | None:
    """What must be said before any figure: that it is of one rank alone."""
    if len(report.ranks) > 1 or report.world_size == 1:
        return None
    return (
        f"This is only rank {report.ranks[0]} of {report.world_size:,}: the other ranks are "
        "missing, so waiting for a straggler can't be told from transfer. Give all ranks' files."
    )


def opening(report: Report) -> str | None:
    if not (report.steps and report.steps.mean_s and (report.slowdowns or report.budget)):
        return None
    best_s = report.best_step_s if report.slowdowns else None
    sentence = step_text(report.steps.mean_s, best_s, report.slowdowns)
    if idle_s := report.idle_s:
        busy = step_text(report.steps.mean_s - idle_s, best_s and best_s - idle_s, report.slowdowns)
        sentence = f"Without idle time, s{busy[1:]}"
    if report.slowdowns:
        return f"{sentence} The bottleneck is {report.slowdowns[0].bottleneck}."
    return f"{sentence} {largest_text([each for each in report.budget if each.part != 'idle'])}"


def what_if_lines(report: Report) -> Iterator[str]:
    if not (report.what_if and report.steps and (step_s := report.steps.mean_s)):
        return
    rows = [(each.change, each.step_s) for each in report.what_if.changes]
    if len(rows) > 1:
        rows.append(("all of those", report.what_if.step_s))
    for change, then_s in rows:
        percent = f"{then_s / step_s - 1:+.1%}"
        yield f"With {change}, step time would be {time_text(then_s)} ({percent})."


def remarks(report: Report) -> Iterator[str]:
    """All but the slowdowns."""
    steps = report.steps
    if report.doubt and report.ops:
        yield doubt_text(report.doubt, found_some=bool(report.slowdowns))
    if steps and (slower := steps.slower_from):
        yield slower.text
    # Exposed communication may be one slow host's.
    is_shared = all(each.kind in ("bubble", "overhead") for each in report.slowdowns)
    if report.judged_steps and is_shared and not (report.doubt or report.findings):
        yield (
            f"{NO_STRAGGLER[:-1]} in the steps that are on record in full."
            if report.dropped
            else NO_STRAGGLER
        )
    for uneven in report.imbalances[:1]:
        times = (
            f", {uneven.received_bytes / uneven.others_bytes:,.3g} times"
            if uneven.others_bytes
            else ""
        )
        yield (
            f"all_to_all on {uneven.group} is uneven: rank {uneven.rank} receives "
            f"{size_text(uneven.received_bytes)}{times or ', against'} the others' "
            f"{size_text(uneven.others_bytes)}."
        )


def step_text(step_s: float, best_s: float | None, slowdowns: Sequence[Slowdown]) -> str:
    if best_s is None:
        return f"Step time is {time_text(step_s)}."
    bound = "as little as" if any(each.is_upper_bound for each in slowdowns) else "about"
    return f"Step time is {time_text(step_s)}, and could be {bound} {time_text(best_s)}."


def slowdown_lines(slowdowns: Sequence[Slowdown], listed: int = _LISTED) -> Iterator[str]:
    """A cause and a fix each have an indented line."""
    for slowdown in slowdowns[:listed]:
        yield slowdown.summary
        if slowdown.explanation:
            yield f"  Cause: {slowdown.explanation}"
        if slowdown.advice:
            yield f"  Fix: {slowdown.advice}"
    if rest := slowdowns[listed:]:
        kinds = ", ".join(dict.fromkeys(each.kind for each in rest))
        gain = time_text(sum(each.gain_s for each in rest))
        yield f"... and {len(rest):,} more ({kinds}) for {gain}; `commlens report --json` has all."


def doubt_text(doubt: str, *, found_some: bool) -> str:
    opening = "There may be more" if found_some else "A straggler can't be ruled out"
    return f"{opening}: {doubt}."
