"""Tells the ranks that died by themselves from those that were ended because of another."""

import bisect
import enum
import signal
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from commlens.analysis.hangs.job import Job
from commlens.analysis.hangs.waits import Wait
from commlens.tables.process import ProcessState

_TEARDOWN_S = 2.0  # how far apart ranks that raised the same exception may exit
_SWEEP_S = 1.0  # how long a launcher takes to end all its ranks
_NEVER_NS = 2**63  # later than any time in a record
# Of a death that a keeper saw, how far the time may be off. A virtual machine takes up to this long
# to wake an idle CPU, which the kernel doesn't count as waiting for one.
_WAKING_S = 0.002
# How a launcher, a scheduler or a user asks a job to end. Other signals strike one process.
_REQUESTS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Order(enum.Enum):
    """What is known of the order in which some killed ranks and the others died."""

    CLEAR = enum.auto()
    JUST_FIRST = enum.auto()  # the others followed so soon that one blow may have ended all
    UNKNOWN = enum.auto()  # among themselves, so one's death may have ended the rest


def order_of_deaths(job: Job, ranks: Sequence[int]) -> Order:
    """Takes killed ranks of which none is known to have followed another."""
    first, *_, last = sorted([*ranks, ranks[0]], key=job.end_s)
    # Ranks that went with their keepers were not ended by a launcher.
    has_keepers = not all(job.processes[rank].lag_s for rank in ranks)
    is_everyone = len(ranks) == len(job.processes)
    close = job.end_s(last) - job.end_s(first) <= job.slack_s(first, last)
    if len(ranks) > 1 and (is_everyone or (close and has_keepers)):
        return Order.UNKNOWN
    just_after = (
        other
        for other in job.processes.keys() - set(ranks)
        if job.state(other) is ProcessState.KILLED
        and job.end_s(other) - job.end_s(first) < _SWEEP_S
    )
    was_struck = job.processes[first].signal not in (None, *_REQUESTS)
    if has_keepers and any(
        not was_struck or job.processes[other].signal not in _REQUESTS for other in just_after
    ):
        return Order.JUST_FIRST
    return Order.CLEAR


def had_long_waited(job: Job, waits: Mapping[int, Wait], rank: int) -> bool:
    """Whether the job was already hanging when this rank ended."""
    return any(
        wait.long and job.end_s(rank) - job.time_s(other, wait.since_ns) >= wait.patience_s
        for other, wait in waits.items()
    )


def _was_asked_after(job: Job, rank: int, other: int) -> bool:
    """The one was asked to end, as a launcher does once the other has crashed."""
    ours, theirs = job.processes[rank], job.processes[other]
    if ours.signal not in _REQUESTS or theirs.signal in _REQUESTS:
        return False
    if theirs.signal is None:  # it may have been asked too
        return _died_later(job, rank, other)
    return job.end_s(other) - job.end_s(rank) <= job.slack_s(rank, other)


def _died_later(job: Job, rank: int, other: int) -> bool:
    ours, theirs = job.processes[rank], job.processes[other]
    gap_s = job.end_s(rank) - job.end_s(other)
    is_exact = ours.is_end_exact and (theirs.is_end_exact or theirs.state is ProcessState.EXITED)
    if is_exact and ours.clock == theirs.clock and not ours.signal == theirs.signal in _REQUESTS:
        return gap_s > theirs.end_error_s + _WAKING_S
    return gap_s > job.slack_s(rank, other)


def find_own_deaths(job: Job, waits: Mapping[int, Wait], doomed: Iterable[int]) -> set[int]:
    """The ranks whose death followed from no other rank's fault.

    `waits` has each rank's most telling wait. `doomed` are the ranks that ran an op which their
    backend may have aborted them for.
    """
    crashed = {rank for rank in job.processes if job.has_crashed(rank)}
    stuck = {rank for rank in crashed & waits.keys() if waits[rank].long or waits[rank].row.refused}
    stuck |= crashed & set(doomed)
    cut_off = {rank for rank in crashed & waits.keys() if waits[rank].failed} - stuck
    suspects = sorted(crashed - stuck - cut_off, key=job.end_s)
    if not suspects:
        return set()
    first, first_stuck, first_cut_off = (
        min(ranks, key=job.end_s, default=None) for ranks in (suspects, stuck, cut_off)
    )

    def lag(rank: int, earlier: int | None) -> float:
        """In units of the slack. Beyond 1, it is sure to have ended later; below -1, earlier."""
        if earlier is None:
            return -2
        return (job.end_s(rank) - job.end_s(earlier)) / job.slack_s(rank, earlier)

    failures_ns: dict[str, int] = {}  # the first on each clock
    for rank in cut_off:
        clock, end_ns = job.processes[rank].clock, waits[rank].row.end_ns or _NEVER_NS
        failures_ns[clock] = min(end_ns, failures_ns.get(clock, _NEVER_NS))

    def outlived_a_failure(rank: int) -> bool:
        """Then its death didn't cause that."""
        process = job.processes[rank]
        alive_ns = (process.seen_ns or 0) - _WAKING_S * 1e9 * process.is_end_exact
        return alive_ns > failures_ns.get(process.clock, _NEVER_NS)

    # The first that was not asked to end, even if others that were seem to have ended before it.
    struck = next((r for r in suspects if job.processes[r].signal not in _REQUESTS), suspects[0])

    # Ranks that one blow ends die a few milliseconds apart, with no gap after the first of them.
    is_first_alone = all(_died_later(job, rank, suspects[0]) for rank in suspects[1:])

    def set_off_the_end(rank: int) -> bool:
        """A launcher can ask the stuck ranks to end within the slack of this one's death."""
        return (
            first_stuck is not None
            and _was_asked_after(job, first_stuck, rank)
            and _died_later(job, first_stuck, rank)
        )

    def follows_another(rank: int) -> bool:
        if lag(rank, first_stuck) > -1 and not set_off_the_end(rank):
            return True
        if job.state(rank) is ProcessState.KILLED:
            was_asked = job.processes[rank].signal in _REQUESTS
            return (
                (is_first_alone and rank != first)
                or lag(rank, first) > 1
                or _was_asked_after(job, rank, struck)
                or lag(rank, first_cut_off) > 1
                or outlived_a_failure(rank)
                or (was_asked and had_long_waited(job, waits, rank))
            )
        # An exit is marked after a long teardown, in which peers may notice and leave first.
        alike = job.processes[rank].exit_code == job.processes[suspects[0]].exit_code
        soon = job.end_s(rank) - job.end_s(suspects[0]) < _TEARDOWN_S
        return lag(rank, first) > 1 and not (alike and soon)

    survivors = _Survivors(job)
    firsts = {job.processes[rank].host: rank for rank in reversed(suspects)}

    def is_swept(rank: int) -> bool:
        """A launcher signals all that are left, and some may take long to go."""
        earlier = firsts[job.processes[rank].host]
        soon = job.end_s(rank) - job.end_s(earlier) < _SWEEP_S
        return job.processes[rank].signal in _REQUESTS or (lag(rank, earlier) > 1 and soon)

    return {
        rank
        for rank in suspects
        if not follows_another(rank) or (survivors.outlived(rank) and not is_swept(rank))
    }


class _Survivors:
    """A launcher ends all of a host's ranks. One that most of them outlived was not its doing."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ends_s: dict[str, list[float]] = defaultdict(list)
        self._free_until_s: dict[str, list[float]] = defaultdict(list)
        for rank, process in job.processes.items():
            end_s = job.end_s(rank) if job.has_ended(rank) else float("inf")
            self._ends_s[process.host].append(end_s)
            self._free_until_s[process.host].append(
                end_s - _SWEEP_S * (process.state is ProcessState.KILLED)
            )
        for times_s in (*self._ends_s.values(), *self._free_until_s.values()):
            times_s.sort()

    def outlived(self, rank: int) -> bool:
        job = self._job
        if job.state(rank) is not ProcessState.KILLED:
            return False
        host, end_s = job.processes[rank].host, job.end_s(rank)
        ends_s, free_until_s = self._ends_s[host], self._free_until_s[host]
        others = len(ends_s) - bisect.bisect(ends_s, end_s - job.slack_s(rank, rank)) - 1
        return 2 * (len(ends_s) - bisect.bisect(free_until_s, end_s)) > others > 0
