"""Tells the ranks that died by themselves from those that were ended because of another."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping

from commlens.analysis.diagnosis.job import Job
from commlens.analysis.diagnosis.waits import Wait
from commlens.tables.job import Life

_TEARDOWN_S = 2.0  # how far apart ranks that raised the same exception may exit
_SWEEP_S = 1.0  # how long a launcher takes to end all its ranks
_NEVER_NS = 2**63


def find_own_deaths(job: Job, waits: Mapping[int, Wait], doomed: Iterable[int]) -> set[int]:
    """`doomed` are the ranks that ran an op which their backend may have aborted them for."""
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
        """Then its death didn't cause that. A heartbeat is exact as a sign of life."""
        process = job.processes[rank]
        return (process.seen_ns or 0) > failures_ns.get(process.clock, _NEVER_NS)

    def follows_another(rank: int) -> bool:
        if lag(rank, first_stuck) > -1:
            return True
        if job.life(rank) is Life.KILLED:
            return max(lag(rank, first), lag(rank, first_cut_off)) > 1 or outlived_a_failure(rank)
        # An exit is marked after a long teardown, in which peers may notice and leave first.
        alike = job.processes[rank].exit_code == job.processes[suspects[0]].exit_code
        soon = job.end_s(rank) - job.end_s(suspects[0]) < _TEARDOWN_S
        return lag(rank, first) > 1 and not (alike and soon)

    survivors = _Survivors(job)
    firsts = {job.processes[rank].host: rank for rank in reversed(suspects)}

    def is_swept(rank: int) -> bool:
        """A launcher signals all that are left, and some may take long to go."""
        earlier = firsts[job.processes[rank].host]
        return lag(rank, earlier) > 1 and job.end_s(rank) - job.end_s(earlier) < _SWEEP_S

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
                end_s - _SWEEP_S * (process.life is Life.KILLED)
            )
        for times_s in (*self._ends_s.values(), *self._free_until_s.values()):
            times_s.sort()

    def outlived(self, rank: int) -> bool:
        job = self._job
        if job.life(rank) is not Life.KILLED:
            return False
        host, end_s = job.processes[rank].host, job.end_s(rank)
        ends_s, free_until_s = self._ends_s[host], self._free_until_s[host]
        others = len(ends_s) - bisect.bisect(ends_s, end_s - job.slack_s(rank, rank)) - 1
        return 2 * (len(ends_s) - bisect.bisect(free_until_s, end_s)) > others > 0
