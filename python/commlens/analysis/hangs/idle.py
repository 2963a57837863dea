"""Keeps a rank that waits for work from being taken for one that is missing."""

from commlens.analysis.hangs.causes import Cause
from commlens.analysis.hangs.job import Job
from commlens.analysis.idle.requests import STARTS_ROUNDS, is_waiting_for_requests


def waits_for_work(job: Job, cause: Cause) -> bool:
    """Whether the ranks that are absent from an op have no work to give to those in it.

    A rank that is idle while its peers are in the middle of a request is still missing.
    """
    row, ranks = cause.row, cause.ranks
    if cause.kind != "missing" or row is None or not ranks or not job.processes.keys() >= {*ranks}:
        return False
    call = job.tables.calls[job.events["call"][row.position]]
    source = row.peer if row.op == "recv" else call["root"].item()
    hands_out = [source] == ranks and (row.op == "recv" or call.select(STARTS_ROUNDS).item())
    if all(job.processes[rank].is_idle for rank in ranks):
        return bool(hands_out or job.processes[row.rank].is_idle)
    if not hands_out or row.op == "recv":
        return False
    # The root's own call of that op may be at another line, as under `if rank == 0`.
    line = row.user_site or row.site
    own_lines = job.tables.calls.filter(rank=source).select("user_site", "site").rows()
    is_shared = any((user_site or site) == line for user_site, site in own_lines)
    return is_waiting_for_requests(
        job.whole, job.process_index(ranks[0]), line if is_shared else None
    )
