"""Tells apart the jobs and restarts that share a directory.

Ranks exchange nothing on our behalf and may have been started by different launchers, so no id
can be counted on. What the ranks of one attempt do share is their rendezvous, the world's size,
and a time when all of them were alive. Ranks that hang because they don't share the first two are
put with the job that they were meant for.

A host's records are ordered by its monotonic clock. The wall clock can step, so it only serves to
compare hosts that nothing else ties together.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from commlens.readers.attempts import CLOCK_SLACK_NS
from commlens.readers.records.file import RecordFile
from commlens.record.header import Header
from commlens.record.layout import State

HEARTBEAT_SLACK_NS = 1_000_000_000  # how long a killed process may have outlived its last beat

# What a job's ranks have in common, the most telling first. Records that make a whole world by one
# of these are an attempt, and the rest are tried with the next.
_JOB_KEYS: tuple[Callable[[Header], object], ...] = (
    lambda header: (header.run_ids, header.job_id, header.address),
    lambda header: (header.run_ids, header.job_id),
    lambda header: (header.job_id, header.address),
    lambda header: header.job_id,
    lambda header: None,
)


class _Span(NamedTuple):
    """When some processes were alive, on their host's wall clock as it stood at their start."""

    last_start_ns: int
    first_end_ns: int
    usual_creation_ns: int
    usual_end_ns: int


@dataclass(eq=False)
class Attempt:
    """The records of one run of a job, or of one elastic restart of it."""

    files: dict[int, RecordFile] = field(default_factory=dict)  # by rank
    twins: list[RecordFile] = field(default_factory=list)  # that claim another one's rank

    @property
    def created_unix_ns(self) -> int:
        return self.header.created_unix_ns

    @property
    def header(self) -> Header:
        """The header of its first record."""
        return next(iter(self.files.values())).header

    @property
    def headers(self) -> list[Header]:
        return [file.header for file in self.files.values()]

    @property
    def run_ids(self) -> set[str]:
        """The ids of every `commlens run` that has a process in it."""
        files = (*self.files.values(), *self.twins)
        return {each for file in files for each in file.header.run_ids.split("-")} - {""}

    @property
    def is_whole(self) -> bool:
        return len(self.files) >= self.header.world_size

    @property
    def is_of_one_run(self) -> bool:
        """One `commlens run` started all its ranks, so no other command's process is among them."""
        run_ids = self.header.run_ids
        return self.is_whole and bool(run_ids) and all(h.run_ids == run_ids for h in self.headers)

    @property
    def is_stray(self) -> bool:
        """It has not found all its ranks. NCCL lets them get as far as their first op."""
        return not self.is_whole and all(
            each.events <= 1 and each.version > 1 and each.exit_code != 0 for each in self.headers
        )

    def resembles(self, other: "Attempt") -> bool:
        """Whether nothing shows that the other's processes belong to another job."""
        ours, theirs = self.header, other.header
        if self.is_of_one_run and ours.run_ids != theirs.run_ids:
            return False
        if ours.is_ray_worker and ours.name != theirs.name:  # actors of two classes
            return False
        same_address = any(each.address == theirs.address for each in self.headers)
        return ours.job_id == theirs.job_id and (same_address or not self.is_whole)

    def is_sought_by(self, stray: "Attempt") -> bool:
        """Whether those ranks were meant for this job, and have the wrong size, port or rank."""
        ours, theirs = self.header, stray.header
        fills_gaps = not self.is_whole and not self.files.keys() & stray.files.keys()
        same_place = bool(ours.rendezvous) and ours.rendezvous == theirs.rendezvous
        if ours.restart != theirs.restart or not (same_place or fills_gaps):
            return False
        sides = self.headers, stray.headers
        shift_ns = common_clock([*sides[0], *sides[1]])
        last_to_start_ns = max(min(h.started_ns + shift_ns(h) for h in side) for side in sides)
        first_end_ns = min(h.seen_ns + shift_ns(h) for side in sides for h in side)
        return last_to_start_ns <= first_end_ns and self.resembles(stray)

    def merge(self, other: "Attempt") -> None:
        self.twins += other.twins
        for rank, file in other.files.items():
            if self.files.setdefault(rank, file) is not file:
                self.twins.append(file)

    @cached_property
    def span(self) -> _Span:
        """When its ranks were alive. It is cached while they are still those of one host."""
        headers = self.headers
        wall_ns = _wall_shift_ns(headers[0]) - _boot_shift_ns(headers[0])

        def times_ns(time_ns: Callable[[Header], int]) -> list[int]:
            return [time_ns(each) + _boot_shift_ns(each) + wall_ns for each in headers]

        return _Span(
            last_start_ns=max(times_ns(lambda each: each.started_ns)),
            first_end_ns=min(times_ns(_latest_end_ns)),
            usual_creation_ns=statistics.median_low(times_ns(lambda each: each.created_ns)),
            usual_end_ns=statistics.median_low(times_ns(lambda each: each.seen_ns)),
        )


def split_attempts(files: Iterable[RecordFile]) -> list[Attempt]:
    """Sorts records into attempts, and returns those oldest first."""
    found: list[Attempt] = []
    left = list(_distinct(files))
    for job_key in _JOB_KEYS:
        jobs = defaultdict(list)
        for file in left:
            header = file.header
            jobs[header.rendezvous, header.world_size, job_key(header)].append(file)
        attempts = [each for job in jobs.values() for each in _attempts_of_job(job)]
        found += [each for each in attempts if each.is_whole]
        partial = [each for each in attempts if not each.is_whole]
        left = [file for each in partial for file in each.files.values()]
    found = _oldest_first([*found, *partial])
    for stray in found[::-1]:
        others = (each for each in found[::-1] if each is not stray and each.is_sought_by(stray))
        if stray.is_stray and (job := next(others, None)):
            job.merge(stray)
            found.remove(stray)
    return found


def _attempts_of_job(files: Iterable[RecordFile]) -> list[Attempt]:
    by_host = defaultdict(list)
    for file in files:
        by_host[file.header.boot_id, file.header.host].append(file)
    attempts, *others = sorted(map(_attempts_on_host, by_host.values()), key=len, reverse=True)
    for parts in others:
        matches = _matches(parts, attempts)
        for part in parts:
            matches[part].merge(part) if part in matches else attempts.append(part)
    return attempts


def _attempts_on_host(files: list[RecordFile]) -> list[Attempt]:
    attempts: list[Attempt] = []
    restarts: dict[int, int] = {}  # by launcher
    first_end_ns = 0
    for file in sorted(files, key=lambda f: f.header.created_ns + _boot_shift_ns(f.header)):
        header, shift_ns = file.header, _boot_shift_ns(file.header)
        if (
            not attempts
            or header.rank in attempts[-1].files
            or restarts.get(header.parent_pid, header.restart) != header.restart
            or header.started_ns + shift_ns > first_end_ns
        ):
            attempts.append(Attempt())
            restarts, first_end_ns = {}, 2**63
        attempts[-1].files[header.rank] = file
        restarts[header.parent_pid] = header.restart
        first_end_ns = min(first_end_ns, _latest_end_ns(header) + shift_ns)
    return attempts


def _matches(parts: list[Attempt], attempts: list[Attempt]) -> dict[Attempt, Attempt]:
    """The attempt that each of one host's parts belongs to, if any.

    A host that took part in every attempt is matched by order. Otherwise the nearest in time is
    taken, since the ranks of a quick restart also fit into the place of a host that was lost.
    """

    def lacks(attempt: Attempt, part: Attempt) -> bool:
        return not any(rank in attempt.files for rank in part.files)

    def overlaps(attempt: Attempt, part: Attempt) -> bool:
        ours, theirs = attempt.span, part.span
        last_start_ns = max(ours.last_start_ns, theirs.last_start_ns)
        return last_start_ns <= min(ours.first_end_ns, theirs.first_end_ns) + CLOCK_SLACK_NS

    def share_an_id(attempt: Attempt, part: Attempt) -> bool:
        ours, theirs = attempt.header, part.header
        return ours.job_id == theirs.job_id != "" or ours.run_ids == theirs.run_ids != ""

    in_order = list(zip(attempts, parts, strict=False))
    if len(parts) == len(attempts) and all(
        lacks(*pair) and (overlaps(*pair) or share_an_id(*pair)) for pair in in_order
    ):
        return {part: attempt for attempt, part in in_order}
    pairs = [p for p in itertools.product(attempts, parts) if lacks(*p) and overlaps(*p)]
    matches: dict[Attempt, Attempt] = {}
    for attempt, part in sorted(pairs, key=lambda pair: _distance_ns(pair[0].span, pair[1].span)):
        if part not in matches and attempt not in matches.values():
            matches[part] = attempt
    return matches


def _distance_ns(one: _Span, other: _Span) -> int:
    """A host's clock may be off, which shifts both ends alike, so the lengths count for more."""
    begin_ns = one.usual_creation_ns - other.usual_creation_ns
    end_ns = one.usual_end_ns - other.usual_end_ns
    return abs(begin_ns) + abs(end_ns) + 2 * abs(end_ns - begin_ns)


def _oldest_first(attempts: list[Attempt]) -> list[Attempt]:
    """Two that share a host, or are linked by others that do, are ordered by that host's clock."""
    boots_ns: dict[str, int] = {}  # when each kernel started, on one clock
    began_ns = {}
    for attempt in sorted(attempts, key=lambda each: each.created_unix_ns):
        uptimes_ns = {h.boot_id: h.created_ns + _boot_shift_ns(h) for h in attempt.headers[::-1]}
        known = (boots_ns[boot] + ns for boot, ns in uptimes_ns.items() if boot in boots_ns)
        began_ns[attempt] = next(known, attempt.created_unix_ns)
        for boot, uptime_ns in uptimes_ns.items():
            boots_ns.setdefault(boot, began_ns[attempt] - uptime_ns)
    return sorted(attempts, key=began_ns.__getitem__)


def may_be_mixed(chosen: Attempt, attempts: Sequence[Attempt]) -> bool:
    """Whether another job that looks the same was recording one of its ranks at the same time."""
    for other in attempts:
        if other is chosen or not chosen.resembles(other):
            continue
        for rank in other.files.keys() & chosen.files.keys():
            ours, theirs = pair = chosen.files[rank].header, other.files[rank].header
            shift_ns = common_clock(pair)
            if (ours.rendezvous, ours.world_size) == (theirs.rendezvous, theirs.world_size) and max(
                each.created_ns + shift_ns(each) for each in pair
            ) < min(each.seen_ns + shift_ns(each) for each in pair):
                return True
    return False


def _distinct(files: Iterable[RecordFile]) -> Iterable[RecordFile]:
    """Keeps only the latest of the copies of each record."""
    by_age = sorted(files, key=lambda file: (file.header.events, file.header.heartbeat_ns))
    return {file.header.id: file for file in by_age}.values()


def common_clock(headers: Sequence[Header]) -> Callable[[Header], int]:
    """Gives what to add to a record's times, to compare them with these other records'."""
    return _boot_shift_ns if len({each.boot_id for each in headers}) == 1 else _wall_shift_ns


def _boot_shift_ns(header: Header) -> int:
    return -header.time_namespace_offset_ns


def _wall_shift_ns(header: Header) -> int:
    """As of the record's creation, so that a later step of the clock changes nothing."""
    return header.created_unix_ns - header.created_ns


def _latest_end_ns(header: Header) -> int:
    slack_ns = 0 if header.state == State.EXITED else HEARTBEAT_SLACK_NS
    return header.ended_before_ns or header.heartbeat_ns + slack_ns
