"""The usual cause of a finding whose pattern is a known one, and its mend."""

from commlens.analysis.hangs.causes import Cause
from commlens.analysis.hangs.desyncs import Desync
from commlens.analysis.hangs.job import Job, Row
from commlens.record.set_up import DESTROY
from commlens.tables.process import ProcessState

_ONLY_RANK_0 = "A call under `if rank == 0`. Every rank of the group must make it."
_UNUSED = (
    "Unused parameters: a rank that doesn't use one reduces no gradient for it. Reduce zeros "
    "there, or give DDP find_unused_parameters=True."
)
_UNEQUAL = (
    "Loaders of unequal length, or a skipped batch. Give all ranks as many batches and have them "
    "agree on a skip, or use DDP's join()."
)
_NO_BACKWARD = (
    "A skipped backward pass, or unused parameters. Have all ranks agree on a skip, or give DDP "
    "find_unused_parameters=True."
)
_SKIPPED_MODULE = "A module that only some ranks run. Run it on all, or shard only its parent."
_GENERATION = (
    "Generation of unequal length. Keep every rank going until all have finished, as "
    "synced_gpus=True does."
)
_OF_FIELD = {
    "thread": "Two threads use one group. Give the second a group of its own, from new_group().",
    "order": "An order that follows each rank's own data. Make the calls in a fixed order.",
}
_CROSSED_SENDS = "Sends and recvs pair up by their order. Post them in the same order on both ends."
_NETWORK = "A link, switch or NIC that is down. `commlens bench --pairs` tries each pair of hosts."
_ELSEWHERE = (
    "Their host has a directory of its own, or is down. Copy all hosts' records into one "
    "directory, and run `commlens check` on that."
)


def usual_cause(job: Job, cause: Cause) -> str | None:
    if cause.between:
        return _NETWORK
    if cause.kind == "missing" and job.state(cause.ranks[0]) is ProcessState.NO_RECORD:
        return _ELSEWHERE
    if cause.mismatch and cause.mismatch.field in _OF_FIELD:
        return _OF_FIELD[cause.mismatch.field]
    if cause.desync:
        return _of_desync(job, cause.desync)
    if cause.mismatch and cause.suspected:
        return _CROSSED_SENDS
    if cause.kind == "missing" and cause.row and _has_finished(job, cause.ranks[0]):
        if cause.pending and list(cause.pending.inside) == [0] and not _is_of_a_pass(cause.row):
            return _ONLY_RANK_0
        return _of_loop(job, cause.row)
    only_rank_0 = cause.kind == "deadlock" and cause.ranks == [0]
    if cause.mismatch and cause.mismatch.field == "op":
        sides = cause.mismatch.sides.values()
        only_rank_0 = any(
            [(r.rank, r.op != "barrier") for r in side] == [(0, True)] for side in sides
        )
    return _ONLY_RANK_0 if only_rank_0 else None


def _has_finished(job: Job, rank: int) -> bool:
    last = job.processes[rank].set_up.last if rank in job.processes else None
    return job.state(rank) is ProcessState.EXITED or bool(last and last.op == DESTROY)


def _is_of_a_pass(row: Row) -> bool:
    return (row.purpose or "").startswith(("ddp_b", "fsdp_", "zero_"))


def _of_loop(job: Job, row: Row) -> str | None:
    """Takes the op that some ranks left out."""
    stack = job.stack_of(row)
    if stack and stack.has_function("generate"):
        return _GENERATION
    if _is_of_a_pass(row):
        return _UNEQUAL
    return _UNUSED if stack and stack.has_function("_engine_run_backward") else None


def _is_rank_0_alone(desync: Desync) -> bool:
    """It made a call that the others don't, or that is new."""
    return desync.at_fault == [0] and (
        bool(desync.new_side) or (desync.long[0].rank, desync.counts[0]) == (0, 0)
    )


def _of_desync(job: Job, desync: Desync) -> str | None:
    row = desync.long[0]
    if desync.ran_forward and row.purpose == "ddp_bucket" and not _is_rank_0_alone(desync):
        return _NO_BACKWARD
    if not desync.counts[0] and row.module and desync.short[0].module:
        return _SKIPPED_MODULE
    if row.stack_id and row.stack_id == desync.short[0].stack_id:
        return _UNUSED
    known = _of_loop(job, row)
    if _is_rank_0_alone(desync) and known != _GENERATION:
        shorter = known == _UNEQUAL and not desync.ran_forward and desync.short[0].rank == 0
        return _ONLY_RANK_0 + " Or that rank's loader is shorter, or it skipped a batch." * shorter
    return known or (_UNEQUAL if desync.counts[0] > 1 else None)
