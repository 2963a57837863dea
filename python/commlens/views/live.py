"""One screen of `commlens top`."""

from collections import Counter
from collections.abc import Callable

from commlens.analysis.model.findings import Verdict
from commlens.monitor.status import LiveStatus, RankStatus
from commlens.tables.job import Life
from commlens.views.diagnosis import check_text
from commlens.views.text import columns_text, printable
from commlens.views.verdict import doubt_text, slowdown_lines, step_text
from commlens.wording import plural, rate_text, share_text, time_text

_HEAD = ["rank", "state", "op", "group", "line", "for", "step", "busbw", "waiting"]


def screen_text(status: LiveStatus, width: int, height: int) -> str:
    states = Counter(rank.life.value for rank in status.ranks)
    if unrecorded := status.world_size - len(status.ranks):
        states["without a record"] = unrecorded
    head = f"{plural(status.world_size, 'rank')}: "
    head += ", ".join(f"{count:,} {state}" for state, count in states.items()) + "."
    if status.step_s is not None:
        best_s = status.verdict.best_step_s if status.verdict.slowdowns else None
        head += " " + step_text(status.step_s, best_s, status.verdict.slowdowns)
    verdict = check_text(status.check) if status.check.findings else _verdict_text(status.verdict)
    opening = f"{head}\n{verdict}\n"

    used = sum(max(-(-len(line) // width), 1) for line in opening.split("\n")) + 2
    room = max(height - used, 3)
    shown = list(status.ranks)
    if len(shown) > room:
        shown = sorted(sorted(shown, key=_interest(status))[: room - 1], key=lambda rank: rank.rank)
    table = columns_text(_HEAD, [_cells(rank) for rank in shown], left=5).split("\n")
    if hidden := len(status.ranks) - len(shown):
        table.append(f"... and {plural(hidden, 'more rank')}, which wait more than these.")
    return "\n".join([opening, *(line[:width] for line in table)])


def _interest(status: LiveStatus) -> Callable[[RankStatus], tuple[bool, float]]:
    """Those at fault come first, and then those that wait least, as a slow rank does."""
    named = {rank for finding in status.check.findings for rank in finding.ranks}
    named |= {rank for slowdown in status.verdict.slowdowns for rank in slowdown.ranks}
    return lambda rank: (rank.rank not in named, rank.waiting_share or 0)


def _verdict_text(verdict: Verdict) -> str:
    lines = list(slowdown_lines(verdict.slowdowns, listed=2))
    if not lines:
        lines = [
            doubt_text(verdict.doubt, found_some=False)
            if verdict.doubt
            else "No straggler stands out."
        ]
    return "\n".join(map(printable, lines))


def _cells(rank: RankStatus) -> list[str]:
    state = "in" if rank.in_op else "after"
    return [
        str(rank.rank),
        state if rank.life is Life.RUNNING else f"{rank.life.value} {state}",
        rank.op or "-",
        rank.group or "-",
        (rank.where or "-").partition(" (")[0],
        time_text(rank.age_s),
        "-" if rank.step is None else str(rank.step),
        rate_text(rank.busbw_bytes_per_s),
        share_text(rank.waiting_share),
    ]
