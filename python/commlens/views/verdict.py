"""The first lines of a report: the few things that would speed the job up, the largest first."""

from collections.abc import Iterator, Sequence

from commlens.analysis.stats.report import Report
from commlens.analysis.whatif.findings import Slowdown
from commlens.wording import size_text, time_text

NO_STRAGGLER = "There is no straggler."
_LISTED = 3  # slowdowns, so that the tables still fit on the screen


def findings(report: Report) -> Iterator[str]:
    """A cause and a fix each have an indented line."""
    if first := opening(report):
        yield first
    yield from slowdown_lines(report.slowdowns)
    yield from remarks(report)


def opening(report: Report) -> str | None:
    if report.slowdowns and report.steps and report.steps.mean_s:
        return step_text(report.steps.mean_s, report.best_step_s, report.slowdowns)
    return None


def remarks(report: Report) -> Iterator[str]:
    """All but the slowdowns."""
    steps = report.steps
    if report.doubt and report.ops:
        yield doubt_text(report.doubt, found_some=bool(report.slowdowns))
    if steps and (slower := steps.slower_from):
        yield slower.text
    if report.judged_steps and not (report.slowdowns or report.doubt or report.findings):
        yield NO_STRAGGLER
    if loading := report.data_loading:
        yield loading.message
        yield f"  Fix: {loading.advice}"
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
    for slowdown in slowdowns[:listed]:
        yield slowdown.summary
        if slowdown.explanation:
            yield f"  Cause: {slowdown.explanation}"
        yield f"  Fix: {slowdown.advice}"
    if rest := slowdowns[listed:]:
        kinds = ", ".join(dict.fromkeys(each.kind for each in rest))
        yield f"... and {len(rest):,} more ({kinds}); `commlens report --json` has all."


def doubt_text(doubt: str, *, found_some: bool) -> str:
    opening = "There may be more" if found_some else "A straggler can't be ruled out"
    return f"{opening}: {doubt}."
