"""Keeps the blame from ranks that may be waiting in communication that is not recorded.

To the wait-for graph, a rank that waits in pynccl or in a store looks like one that is stuck. So
a rank that uses such a way is only named if something shows that it is not waiting there.
"""

import dataclasses

from commlens.analysis.hangs.causes import Cause
from commlens.analysis.hangs.job import Job
from commlens.analysis.hangs.stacks import frames_now
from commlens.record.waiting import DATA_LOADER
from commlens.tables.process import ProcessState


def without_unseen_waiters(job: Job, cause: Cause) -> Cause:
    """Moves the ranks that may be waiting unseen out of those at fault."""
    if cause.kind != "missing" and not cause.gpu_is_behind:
        return cause
    excused = {rank for rank in cause.ranks if _may_be_waiting(job, cause, rank)}
    if not excused:
        return cause
    ranks = [rank for rank in cause.ranks if rank not in excused]
    return dataclasses.replace(
        cause, ranks=ranks, may_wait_unseen=sorted(excused), suspected=cause.suspected or not ranks
    )


def _may_be_waiting(job: Job, cause: Cause, rank: int) -> bool:
    if rank not in job.processes or not job.tables.unseen_ways([job.processes[rank]]):
        return False
    has_left = job.state(rank) is ProcessState.EXITED and not job.has_crashed(rank)
    if has_left or job.processes[rank].was_stopped:
        return False
    if cause.gpu_is_behind:  # wherever its host is
        return True
    return not any(DATA_LOADER in frame for frame in frames_now(job, rank))
