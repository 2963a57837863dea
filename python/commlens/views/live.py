"""A live job: a screen of `commlens top`, its JSON, and what there is to announce."""

import time
from collections.abc import Callable

import msgspec

from commlens.analysis.hangs.findings import SCHEMA, Finding
from commlens.analysis.whatif.findings import Slowdown, Verdict
from commlens.monitor.alerts import Item
from commlens.monitor.monitor import Snapshot
from commlens.monitor.status import RankStatus
from commlens.tables.process import ProcessState
from commlens.views.budget import budget_text
from commlens.views.diagnosis import check_text, finding_text
from commlens.views.text import columns_text, printable, printable_json
from commlens.views.verdict import doubt_text, slowdown_lines, step_text
from commlens.wording import plural, rate_text, share_text, time_text

_HEAD = ["rank", "host", "state", "op", "group", "line", "for", "step", "busbw", "waiting"]


def screen_text(look: Snapshot, width: int, height: int) -> str:
    status, check = look.status, look.check
    assert status is not None and check is not None
    head = f"{plural(look.world_size, 'rank')}: "
    head += ", ".join(
        f"{count:,} {'without a record' if life is ProcessState.NO_RECORD else life.value}"
        for life, count in look.states.items()
    )
    head += "."
    if look.worlds:
        head += printable(
            f" They are in {len(look.worlds):,} worlds, and this is {look.worlds[0]}."
        )
    if status.step_s is not None:
        best_s = status.verdict.best_step_s if status.verdict.slowdowns else None
        sentence = step_text(status.step_s, best_s, status.verdict.slowdowns)
        head += f" Without idle time, s{sentence[1:]}" if status.idle_s else f" {sentence}"
    verdict = check_text(check) if check.findings else _verdict_text(status.verdict)
    if look.slower and not check.findings:
        verdict = f"{printable(look.slower.change)}\n{verdict}"
    if status.verdict.budget.parts and not check.findings:
        head += f"\nPer step: {printable(budget_text(status.verdict.budget.parts))}."
    opening = f"{head}\n{verdict}\n"

    used = sum(max(-(-len(line) // width), 1) for line in opening.split("\n")) + 2
    room = max(height - used, 3)
    shown = list(status.ranks)
    if len(shown) > room:
        shown = sorted(sorted(shown, key=by_interest(look))[: room - 1], key=lambda rank: rank.rank)
    rows = [_HEAD, *map(_cells, shown)]
    if len({rank.host for rank in status.ranks}) == 1:
        rows = [[row[0], *row[2:]] for row in rows]
    table = columns_text(rows[0], rows[1:], left=len(rows[0]) - 4).split("\n")
    if hidden := len(status.ranks) - len(shown):
        table.append(f"... and {plural(hidden, 'more rank')}, which wait more than these.")
    return "\n".join([opening, *(line[:width] for line in table)])


def look_json(look: Snapshot) -> str:
    status = look.status
    assert status is not None
    fields = {
        "schema": SCHEMA,
        "unix_ns": time.time_ns(),
        "attempt": look.attempt,
        "world_size": look.world_size,
        "worlds": look.worlds,
        "states": {life.value: count for life, count in look.states.items()},
        "step": look.step,
        "step_s": look.step_s,
        "slower": look.slower,
        "findings": look.findings,
        "budget": status.verdict.budget.parts,
        "slowdowns": status.verdict.slowdowns,
        "doubt": status.verdict.doubt,
        "ranks": status.ranks,
    }
    return printable_json(msgspec.json.encode(fields).decode())


def item_json(item: Item) -> str:
    kind = "finding" if isinstance(item, Finding) else "slowdown"
    fields = {"schema": SCHEMA, "type": kind, **msgspec.to_builtins(item)}
    return printable_json(msgspec.json.encode(fields).decode())


def item_text(item: Item, look: Snapshot) -> str:
    if isinstance(item, Finding):
        return finding_text(item, look.check.processes if look.check else ())
    lines = slowdown_lines([item]) if isinstance(item, Slowdown) else [item.message]
    return "\n".join(map(printable, lines))


def by_interest(look: Snapshot) -> Callable[[RankStatus], tuple[bool, float]]:
    """Those at fault come first, and then those that wait least, as a slow rank does."""
    slowdowns = look.status.verdict.slowdowns if look.status else ()
    named = {rank for finding in look.findings for rank in finding.ranks}
    named |= {rank for slowdown in slowdowns for rank in slowdown.ranks}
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
        rank.host or "-",
        state if rank.state is ProcessState.RUNNING else f"{rank.state.value} {state}",
        rank.op or "-",
        rank.group or "-",
        (rank.where or "-").partition(" (")[0],
        time_text(rank.age_s),
        "-" if rank.step is None else str(rank.step),
        rate_text(rank.busbw_bytes_per_s),
        share_text(rank.waiting_share),
    ]
