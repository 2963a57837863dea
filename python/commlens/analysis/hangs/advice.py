"""The cause of a finding as far as the record shows it, or its possible causes, and the fix."""

import polars as pl

from commlens.analysis.hangs.causes import Cause
from commlens.analysis.hangs.desyncs import Desync
from commlens.analysis.hangs.findings import Advice
from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.hangs.stacks import advice_on_outside_wait
from commlens.analysis.idle.threads import OpThread
from commlens.record.set_up import DESTROY
from commlens.record.waiting import waits_for_a_ray_task
from commlens.tables.process import ProcessState

_ONLY_RANK_0 = Advice(
    "Rank 0 alone made that call, as it does under `if rank == 0`.",
    "Make the call on every rank of the group.",
)
_ONLY_RANK_0_OR_SHORTER = Advice(
    "Possible causes: a call under `if rank == 0`, fewer batches on that rank, or one that it "
    "skipped.",
    "Make the call on every rank of the group, and give all ranks as many batches.",
)
_UNUSED = Advice(
    "Unused parameters may do this: a rank that doesn't use one reduces no gradient for it.",
    "Reduce zeros for such parameters, or give DDP find_unused_parameters=True.",
)
_OWN_DECISION = (
    "a condition that each rank evaluates by itself, such as its clock or its loss; ranks that "
    "started or resumed at different steps"
)
_SHARE_DECISION = (
    "Broadcast or all-reduce the decision to leave the loop, and the step to resume at."
)
_AFTER_LOADER = Advice(
    "The side that left the loop had just asked a DataLoader for a batch. Possible causes: loaders "
    "of unequal length; a skipped batch; an evaluation that only that side began.",
    "Give all ranks as many batches and have them agree on a skip, or use DDP's join().",
)
_WITHOUT_ASKING = Advice(
    f"The side that left the loop did not ask for another batch first. Possible causes: "
    f"{_OWN_DECISION}.",
    _SHARE_DECISION,
)
_UNEQUAL = Advice(
    f"The record doesn't show why one side left the loop first. Possible causes: {_OWN_DECISION}; "
    "data of unequal length, or a skipped batch.",
    f"{_SHARE_DECISION} Give all ranks as many batches, or use DDP's join().",
)
_NO_BACKWARD = Advice(
    "One side ran a forward pass and reduced no gradient for it. Possible causes: a skipped "
    "backward pass; unused parameters.",
    "Have all ranks agree on a skip, or give DDP find_unused_parameters=True.",
)
_LONE_FORWARD = Advice(
    "DDP broadcasts its buffers in a forward pass, which only some ranks ran here.",
    "Run the forward pass on every rank, or call the model's .module on those that evaluate.",
)
_SKIPPED_MODULE = Advice(
    "Only some ranks ran that FSDP module.", "Run it on all ranks, or shard only its parent."
)
_GENERATION = Advice(
    "Generation of unequal length: the op is inside generate(), which one side left first.",
    "Keep every rank going until all have finished, as synced_gpus=True does.",
)
_OF_FIELD = {
    "thread": Advice(
        "Two threads use one process group.",
        "Give the second thread a group of its own, from new_group().",
    ),
    "module": Advice(
        "The ranks run different modules, or the same ones in different orders, and collectives "
        "pair up by their order alone.",
        "Have all ranks take the same path through the model: draw any random choice from a "
        "generator with one seed, or broadcast it.",
    ),
    "order": Advice(
        "A possible cause is an order that follows each rank's own data, as a set's can.",
        "Make the calls in a fixed order.",
    ),
}
_CROSSED_SENDS = Advice(
    "Sends and recvs pair up by their order.", "Post them in the same order on both ends."
)
_NETWORK = Advice(
    "Possible causes: a link, a switch or a NIC that is down.",
    "Run `commlens bench --pairs`, which tries each pair of hosts, and replace what fails.",
)
_ELSEWHERE = Advice(
    "Their host writes to a directory of its own, or is down.",
    "Copy all hosts' records into one directory, and run `commlens check` on that.",
)
_STUCK_GPU = Advice(
    "A kernel before that op has not finished. The host runs ahead of the GPU, so its stack may "
    "show later code.",
    "Look for Xid errors in that host's dmesg. If there are none, run with CUDA_LAUNCH_BLOCKING=1, "
    "so that the stack ends at the kernel's launch.",
)
_STUCK_HOST = Advice(
    "The rank is busy or blocked outside torch.distributed, at the top of its stack.",
    "Find out why that call does not return. If it is meant to take this long, raise the process "
    "group's timeout.",
)
_NO_TASK = Advice(
    "That Ray actor has no task: the driver has not called it, as it did its peers.",
    "Call the method on every actor of the group before waiting for any of them.",
)
_STUCK_HOST_OR_GPU = Advice(
    f"{_STUCK_HOST.cause} If that line waits for the GPU, as item() does, a kernel is stuck.",
    _STUCK_HOST.fix,
)


def advice_for(job: Job, cause: Cause) -> Advice | None:
    """None if the pattern is not a known one."""
    if cause.between:
        return _NETWORK
    if cause.kind == "missing" and (
        outside := advice_on_outside_wait(job, [*cause.ranks, *cause.may_wait_unseen])
    ):
        return outside
    if not cause.ranks:
        return None
    if cause.kind == "missing":
        if all(_has_no_task(job, rank) for rank in cause.ranks):
            return _NO_TASK
        return _of_absence(job, cause)
    if cause.gpu_is_behind:
        rank = cause.ranks[0]
        return None if job.processes[rank].was_stopped or job.is_cut_short(rank) else _STUCK_GPU
    if not (mismatch := cause.mismatch):
        return _ONLY_RANK_0 if cause.kind == "deadlock" and cause.ranks == [0] else None
    if mismatch.field in _OF_FIELD:
        return _OF_FIELD[mismatch.field]
    is_new = cause.desync.new_side is not None if cause.desync else mismatch.field == "op"
    if is_new and mismatch.lone_forward == cause.ranks:
        return _LONE_FORWARD
    if cause.desync:
        return _of_desync(job, cause.desync)
    if cause.suspected:
        return _CROSSED_SENDS
    alone = ([(row.rank, row.op != "barrier") for row in side] for side in mismatch.sides.values())
    return _ONLY_RANK_0 if mismatch.field == "op" and [(0, True)] in alone else None


def _has_no_task(job: Job, rank: int) -> bool:
    if rank not in job.processes or not job.processes[rank].is_ray_worker:
        return False
    thread = OpThread.of(job.tables, job.process_index(rank))
    return thread is not None and bool(thread.has(waits_for_a_ray_task)[-1])


def _of_absence(job: Job, cause: Cause) -> Advice | None:
    assert cause.row is not None and cause.pending is not None
    rank, state = cause.ranks[0], job.state(cause.ranks[0])
    if state is ProcessState.NO_RECORD:
        return _ELSEWHERE
    last = job.processes[rank].set_up.last
    if state is ProcessState.EXITED or (last and last.op == DESTROY):
        if cause.row.purpose == "ddp_buffers" and not _has_made_call(job, rank, cause.row):
            return _LONE_FORWARD
        if list(cause.pending.inside) == [0] and not _is_of_a_pass(cause.row):
            return _ONLY_RANK_0
        return _of_uneven(job, job.last_rows.get(rank), None, _of_loop(job, cause.row))
    is_elsewhere = rank in cause.pending.absent and not job.processes[rank].was_stopped
    if not is_elsewhere or not job.processes[rank].is_sampled:
        return None
    return _STUCK_HOST if cause.row.device == "cpu" else _STUCK_HOST_OR_GPU


def _has_made_call(job: Job, rank: int, row: Row) -> bool:
    """Whether a rank has ever run an op from the stack that this one has."""
    keys = job.call_keys["key"]
    return keys[job.events["call"][row.position]] in keys.filter(job.tables.calls["rank"] == rank)


def _is_of_a_pass(row: Row) -> bool:
    return (row.purpose or "").startswith(("ddp_b", "fsdp_", "zero_"))


def _of_loop(job: Job, row: Row) -> Advice | None:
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


def _of_desync(job: Job, desync: Desync) -> Advice | None:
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
        return _ONLY_RANK_0_OR_SHORTER if shorter else _ONLY_RANK_0
    advice = known or (_UNEQUAL if desync.counts[0] > 1 and not desync.within_step else None)
    short = desync.short[0]
    earlier = job.events.filter(pl.col("number") < short.number, rank=short.rank).tail(1)
    return _of_uneven(job, next(iter(job.rows(earlier)), None), short, advice)


def _of_uneven(
    job: Job, last: Row | None, then: Row | None, advice: Advice | None
) -> Advice | None:
    """Narrows the causes down by what a rank asked of its loader after its `last` op in a loop."""
    has_asked = job.has_asked_loader(last, then) if last and advice == _UNEQUAL else None
    return advice if has_asked is None else _AFTER_LOADER if has_asked else _WITHOUT_ASKING
