"""What the parsers of a log's lines collect, each fact with the moment at which it was printed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from commlens.readers.logs.lines import Moment
from commlens.record.stacks import library_in
from commlens.tables.log import Counts, Failure, Mismatch, Timeout

# A log has a few such facts for each rank. A job that goes on failing only repeats them.
_MOST_FACTS = 2**19
_YEAR_S = 12 * 31 * 24 * 3600  # as a `Moment` counts


class CutOff(NamedTuple):
    """A rank lost its connection to a peer, or to the store."""

    rank: int


class NamedAbsent(NamedTuple):
    """A monitored barrier says that these ranks never came to it."""

    ranks: tuple[int, ...]


class Alarm(NamedTuple):
    """Some rank has timed out by now: this one, if the line says which."""

    rank: int | None


class TornDown(NamedTuple):
    """A rank's watchdog is ending its process."""

    rank: int


class Exit(NamedTuple):
    """A launcher's word on how a process ended."""

    status: int  # minus its number for a signal
    name: str  # the launcher's own for the process
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    is_first: bool = True  # the launcher saw no other end before it


class WorkerEnded(NamedTuple):
    """torchrun says that a worker has failed, or that it is closing one."""

    launcher_pid: int
    pid: int
    failed_local_rank: int | None = None


_OfRanks = Timeout | Counts | Failure | Mismatch | CutOff | NamedAbsent | Alarm | TornDown
Fact = _OfRanks | Exit | WorkerEnded
Rows = list[tuple[Moment, Fact]]
Exits = list[tuple[Moment, Exit]]
_Kind = TypeVar("_Kind")


@dataclass
class Facts:
    """The facts in the order in which they were read, and what holds for the log as a whole."""

    rows: Rows = field(default_factory=list)
    # Lines without torch's prefix mostly repeat others, so these serve only if no line has it.
    unprefixed: Rows = field(default_factory=list)
    doubts: dict[str, None] = field(default_factory=dict)  # the warnings that go with those
    warnings: dict[str, None] = field(default_factory=dict)
    stated_size: int = 0
    has_gaps: bool = False
    has_start: bool = False  # it goes back to the start of the job
    _first_stamp_s: int | None = None

    def add(self, moment: Moment, fact: Fact, *, doubt: str | None = None) -> None:
        """A `doubt` says why the fact's rank may not be a global one."""
        if moment.stamp_s is not None:
            moment = moment._replace(stamp_s=self._with_year(moment.stamp_s))
        rows = self.unprefixed if doubt else self.rows
        if doubt:
            self.doubts[doubt] = None
        if len(rows) < _MOST_FACTS:
            rows.append((moment, fact))
        else:
            self.warn(f"Only the first {_MOST_FACTS:,} lines about failures were read")
            self.has_gaps = True

    def _with_year(self, stamp_s: int) -> int:
        """Most lines have no year, so each gets the one that puts it nearest to the first line."""
        self._first_stamp_s = self._first_stamp_s or stamp_s
        return stamp_s + _YEAR_S * (1 + round((self._first_stamp_s - stamp_s) / _YEAR_S))

    def warn(self, text: str) -> None:
        self.warnings[text] = None


def rows_of(rows: Rows, kind: type[_Kind]) -> Iterator[tuple[Moment, _Kind]]:
    return ((moment, fact) for moment, fact in rows if isinstance(fact, kind))


def user_site(frames: Iterable[tuple[str, str]]) -> str | None:
    """Finds the first line of the job's own code among files and lines, the innermost first."""
    own = (site for site in frames if not library_in(site[0]) and "/commlens/" not in site[0])
    return next(map(":".join, own), None)
