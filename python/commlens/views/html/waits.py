"""The page's picture of who waits for whom in a finding."""

from collections.abc import Iterator
from typing import NamedTuple

from commlens.analysis.hangs.findings import Finding, Place
from commlens.analysis.hangs.sentences import op_text
from commlens.tables.process import ProcessState
from commlens.wording import ranks_text, time_text

MOST_BOXES = 12  # nobody follows more arrows, and the JSON has all


class Box(NamedTuple):
    """Some ranks that do the same thing."""

    ranks: str
    doing: str
    at_fault: bool
    waits_for: str  # the ranks, of which a box that an arrow leads to may have more
    arrows: list[int]  # to other boxes


class _Ranks(NamedTuple):
    ranks: set[int]
    doing: str
    awaited: set[int]


def boxes_of(finding: Finding) -> list[Box]:
    """The ranks at fault come first."""
    at_fault = set(finding.ranks)
    rows = [_waiting(finding, place) for place in finding.waits[:MOST_BOXES]]
    rows += _not_waiting(finding, at_fault.difference(*(each.ranks for each in rows)))
    rows.sort(key=lambda each: not each.ranks <= at_fault)
    boxes = []
    for ranks, doing, awaited in rows:
        arrows = [at for at, to in enumerate(rows) if to.ranks != ranks and to.ranks & awaited]
        parts = [rows[at].ranks & awaited for at in arrows]
        parts.append(awaited.difference(ranks, *parts))
        waits_for = "; ".join(ranks_text(each) for each in sorted(map(sorted, parts)) if each)
        boxes.append(Box(ranks_text(sorted(ranks)), doing, ranks <= at_fault, waits_for, arrows))
    return boxes


def _waiting(finding: Finding, place: Place) -> _Ranks:
    awaited = set(place.waits_for or ())
    if place.op in ("send", "recv") and place.peer is not None:
        awaited = {place.peer}
    elif not awaited and finding.kind != "stalled":
        awaited = set(finding.ranks) - set(place.ranks)
    doing = f"{'failed in' if place.status == 'failed' else 'in'} {op_text(place)}"
    age = f", for {time_text(place.age_s)}" if place.age_s else ""
    return _Ranks(set(place.ranks), doing + age, awaited)


def _not_waiting(finding: Finding, ranks: set[int]) -> Iterator[_Ranks]:
    for side in finding.sides[:MOST_BOXES]:
        if ours := ranks.intersection(side.ranks):
            ranks = ranks - ours
            yield _Ranks(ours, f"ran {op_text(side)}", set())
    if ranks:
        yield _Ranks(ranks, _state_text(finding), set())


def _state_text(finding: Finding) -> str:
    if finding.state is ProcessState.NO_RECORD:
        return "no record"
    if finding.kind in ("dead", "stalled"):  # which may have happened inside an op
        return finding.kind
    return "not waiting in any op" + ", until killed" * (finding.state is ProcessState.KILLED)
