"""Tells apart the runs and restarts that share a directory.

Ranks exchange nothing on our behalf and may have been started by different launchers, so no id
can be counted on. What the ranks of one attempt do share is their rendezvous, the world's size,
and a time when all of them were alive. Ranks that hang because they don't share the first two are
put with the job that they were meant for.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from commlens.errors import InputError
from commlens.readers.record_file import RecordFile
from commlens.record.header import Header
from commlens.record.layout import State

HEARTBEAT_SLACK_NS = 1_000_000_000  # how long a killed process may have outlived its last beat
CLOCK_SLACK_NS = 60_000_000_000  # how far the wall clocks of two hosts may differ
_LISTED = 5


@dataclass
class Attempt:
    files: dict[int, RecordFile] = field(default_factory=dict)  # by rank
    twins: list[RecordFile] = field(default_factory=list)  # that claim another one's rank
    _first_end_ns: dict[str, int] = field(default_factory=dict)  # by host
    _restarts: dict[tuple[str, int], int] = field(default_factory=dict)  # by launcher
    _earliest_end_ns: int = 2**63

    @property
    def created_unix_ns(self) -> int:
        return next(iter(self.files.values())).header.created_unix_ns

    def admits(self, header: Header) -> bool:
        return (
            header.rank not in self.files
            and self._restarts.get(_launcher(header), header.restart) == header.restart
            and header.started_unix_ns <= self._first_end_ns.get(header.host, 2**63)
            and header.started_unix_ns <= self._earliest_end_ns + CLOCK_SLACK_NS
        )

    @property
    def _header(self) -> Header:
        return next(iter(self.files.values())).header

    @property
    def is_whole(self) -> bool:
        return len(self.files) >= self._header.world_size

    @property
    def is_stray(self) -> bool:
        """It has not found all its ranks. NCCL lets them come as far as their first op."""
        headers = (file.header for file in self.files.values())
        return not self.is_whole and all(
            each.events <= 1 and each.version > 1 and each.exit_code != 0 for each in headers
        )

    def is_sought_by(self, stray: "Attempt") -> bool:
        """Whether those ranks were meant for this job, and have the wrong size, port or rank."""
        ours, theirs = self._header, stray._header
        fills_gaps = not self.is_whole and not self.files.keys() & stray.files.keys()
        same_place = bool(ours.rendezvous) and ours.rendezvous == theirs.rendezvous
        if ours.restart != theirs.restart or not (same_place or fills_gaps):
            return False
        sides = [[file.header for file in each.files.values()] for each in (self, stray)]
        last_to_start_ns = max(min(each.started_unix_ns for each in side) for side in sides)
        return last_to_start_ns <= min(each.heartbeat_unix_ns for side in sides for each in side)

    def take_in(self, stray: "Attempt") -> None:
        self.twins += stray.twins
        for rank, file in stray.files.items():
            self.twins.append(file) if rank in self.files else self.add(file)

    def add(self, file: RecordFile) -> None:
        header = file.header
        end_ns = _latest_end_ns(header)
        self.files[header.rank] = file
        self._restarts[_launcher(header)] = header.restart
        self._first_end_ns[header.host] = min(end_ns, self._first_end_ns.get(header.host, end_ns))
        self._earliest_end_ns = min(end_ns, self._earliest_end_ns)


def split_attempts(files: Iterable[RecordFile]) -> list[Attempt]:
    """Oldest first."""
    jobs: dict[tuple[str, int], list[Attempt]] = defaultdict(list)
    for file in sorted(_distinct(files), key=lambda file: file.header.created_unix_ns):
        attempts = jobs[file.header.rendezvous, file.header.world_size]
        if not attempts or not attempts[-1].admits(file.header):
            attempts.append(Attempt())
        attempts[-1].add(file)
    for attempts in jobs.values():
        for index in range(len(attempts) - 1):
            attempts[index] = _pass_on_latecomers(attempts[index], attempts[index + 1])
    found = sorted(itertools.chain(*jobs.values()), key=lambda attempt: attempt.created_unix_ns)
    for stray in found[::-1]:
        others = (each for each in found[::-1] if each is not stray and each.is_sought_by(stray))
        if stray.is_stray and (job := next(others, None)):
            job.take_in(stray)
            found = [each for each in found if each is not stray]
    return found


def _pass_on_latecomers(earlier: Attempt, later: Attempt) -> Attempt:
    """Moves ranks that only filled a gap in the earlier one, and returns what is left of it.

    When a host is lost with its records, the first ranks of a quick restart fit into their place.
    """
    sure = [file.header for rank, file in earlier.files.items() if rank in later.files]
    theirs = [file.header for file in later.files.values()]
    if later.is_whole or not sure:
        return earlier
    spans_ns, kept = (_typical_span_ns(sure), _typical_span_ns(theirs)), Attempt()
    for file in earlier.files.values():
        to_earlier, to_later = (_distance_ns(file.header, span_ns) for span_ns in spans_ns)
        (later if to_later < to_earlier and later.admits(file.header) else kept).add(file)
    return kept


def _typical_span_ns(headers: Sequence[Header]) -> tuple[int, int]:
    return (
        statistics.median_low(each.created_unix_ns for each in headers),
        statistics.median_low(each.heartbeat_unix_ns for each in headers),
    )


def _distance_ns(header: Header, span_ns: tuple[int, int]) -> int:
    """A host's clock may be off, which shifts both ends alike, so the lengths count for more."""
    begin_ns, end_ns = header.created_unix_ns - span_ns[0], header.heartbeat_unix_ns - span_ns[1]
    return abs(begin_ns) + abs(end_ns) + 2 * abs(end_ns - begin_ns)


def choose_attempt(began_unix_ns: Sequence[int], attempt: int | None, warnings: list[str]) -> int:
    """The index of the one that was asked for, or of the newest."""
    count = len(began_unix_ns)
    number = count if attempt is None else attempt
    if count == number == 1:
        return 0
    entries = [
        f"{index} at {datetime.fromtimestamp(unix_ns / 1e9):%Y-%m-%d %H:%M:%S}"
        for index, unix_ns in enumerate(began_unix_ns, start=1)
    ]
    listed = ", ".join(entries if count <= _LISTED else ["...", *entries[-_LISTED:]])
    if not 1 <= number <= count:
        raise InputError(f"there is no attempt {number}, only {listed}")
    warnings.append(
        f"This is attempt {number} of {count}. Choose another with --attempt N "
        f"(attempt=N in Python): {listed}"
    )
    return number - 1


def may_be_mixed(chosen: Attempt, attempts: Sequence[Attempt]) -> bool:
    """Whether another job that looks the same was recording one of its ranks at the same time."""
    for other in attempts:
        for rank in other.files.keys() & chosen.files.keys() if other is not chosen else ():
            ours, theirs = chosen.files[rank].header, other.files[rank].header
            if (
                (ours.rendezvous, ours.world_size) == (theirs.rendezvous, theirs.world_size)
                and ours.created_unix_ns < theirs.heartbeat_unix_ns
                and theirs.created_unix_ns < ours.heartbeat_unix_ns
            ):
                return True
    return False


def _distinct(files: Iterable[RecordFile]) -> Iterable[RecordFile]:
    """Of the copies of one record, the latest."""
    by_age = sorted(
        files, key=lambda file: (file.header.events, file.header.heartbeat_ns, not file.is_mirror)
    )
    return {file.header.id: file for file in by_age}.values()


def _launcher(header: Header) -> tuple[str, int]:
    return header.host, header.parent_pid


def _latest_end_ns(header: Header) -> int:
    return header.heartbeat_unix_ns + (0 if header.state == State.EXITED else HEARTBEAT_SLACK_NS)
