"""Tells what is new in a snapshot of a job from what has been said before."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from commlens.analysis.hangs.findings import Finding
from commlens.analysis.steps.pace import SlowerFrom
from commlens.analysis.whatif.findings import Slowdown

_FORGOTTEN_AFTER = 10  # verdicts in a row without it, so that one near its floor isn't said anew
_MOST_REMEMBERED = 10_000  # findings, so that a watch of months stays small


@dataclass(frozen=True)
class SlowerStep:
    """The steps have become longer, and have stayed so."""

    step: int  # the first
    before_s: float
    after_s: float
    message: str
    slowdowns: tuple[Slowdown, ...]  # that came or grew with it
    kind: str = "slower_step"

    @property
    def change(self) -> str:
        return SlowerFrom(self.step, self.before_s, self.after_s).text


Item = Finding | Slowdown | SlowerStep


class AlertDeduplicator:
    """Lets each finding and slowdown through once, however many snapshots show it."""

    def __init__(self) -> None:
        self._findings: dict[object, None] = {}
        self._slowdowns: dict[object, int] = {}  # how many verdicts have lacked each since

    def of_findings(self, findings: Sequence[Finding]) -> Iterator[Finding]:
        """A hang is new in a new op. A mismatch that a job repeats in each step is not."""
        for each in findings:
            repeats = each.kind == "dead" or (each.kind == "mismatch" and not each.waited_s)
            place = None if repeats else (each.group, each.seq)
            key = (
                each.world,
                each.kind,
                each.field,
                each.ranks,
                each.kind == "dead" or each.site,
                place,
            )
            if key not in self._findings:
                self._findings[key] = None
                yield each
        for oldest in list(self._findings)[:-_MOST_REMEMBERED]:
            del self._findings[oldest]

    def of_slowdowns(self, slowdowns: Sequence[Slowdown]) -> list[Slowdown]:
        fresh = [each for each in slowdowns if key_of(each) not in self._slowdowns]
        self._slowdowns = {
            key: lacked + 1 for key, lacked in self._slowdowns.items() if lacked < _FORGOTTEN_AFTER
        } | dict.fromkeys(map(key_of, slowdowns), 0)
        return fresh


def key_of(slowdown: Slowdown) -> object:
    """A rank that has just become slow first looks as if it paused."""
    kind = "rank" if slowdown.kind == "pause" and slowdown.ranks else slowdown.kind
    return slowdown.title if kind == "overhead" else kind, slowdown.ranks
