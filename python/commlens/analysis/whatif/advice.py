"""What to do about a slowdown. It is one table, and a slowdown that it lacks gets no advice.

benchmarks/advice.py has a job follow each row, and tests/distributed/test_advice.py looks each
switch up in the installed torch.
"""

from typing import NamedTuple

import polars as pl


class Advice(NamedTuple):
    """A row of the table. It fits if each of its keys does, and None fits anything."""

    name: str
    kind: str | None
    purpose: str | None  # of the op; OWN if the user's code launches it
    cause: str  # what the ranks were doing, or else what the scenario itself saw
    text: str  # with the scenario's facts in braces


OWN = "own"
# A stock trace has no stacks, and so can't show who launches an op.
_IS_USERS = pl.col("waits_seen") & (
    pl.col("stack_id").is_null() | (pl.col("site") == pl.col("user_site"))
)
PURPOSE = pl.coalesce("purpose", pl.when(_IS_USERS).then(pl.lit(OWN)))
"""A call's purpose as the table of advice has it."""

# fmt: off
ADVICE = (
    Advice("persistent_workers", None, None, "worker_start",
           "Pass persistent_workers=True to the DataLoader, so that its workers outlive an epoch."),
    Advice("shared_num_workers", "overhead", None, "data",
           "Raise the DataLoader's num_workers{workers}, so that batches are ready in time."),
    Advice("num_workers", None, None, "data",
           "Raise the DataLoader's num_workers, so that batches are ready in time."),
    Advice("gc_freeze", None, None, "gc",
           "Call gc.freeze() once the job is set up, so that collections pass over what it built."),
    Advice("dynamic_shapes", None, None, "compile",
           "Pass dynamic=True to torch.compile, mark the sizes that change with "
           "torch._dynamo.mark_dynamic, or pad them. TORCH_LOGS=recompiles says what changes."),
    Advice("own_cores", None, None, "cpu_contention",
           "Give each rank cores of its own, with taskset or os.sched_setaffinity, and move other "
           "processes off them."),
    Advice("process_for_thread", None, None, "gil",
           "Run that thread's work in a multiprocessing.Process, which has a GIL of its own."),
    Advice("replace_gpu", "rank", None, "device",
           "Unless its inputs are larger than its peers', run without that GPU. "
           "`nvidia-smi -q -d PERFORMANCE` says whether it is throttled."),
    Advice("move_layers", "stage", None, "heavy_stage",
           "Move layers from {it} to {other} stages{unless}."),
    Advice("balance_router", "imbalance", None, "hot_expert",
           "Spread the tokens evenly: raise the weight of the router's load-balancing loss, or "
           "give a busy expert's neighbours to other ranks."),
    Advice("equal_batches", "imbalance", None, "uneven_work",
           "Give the ranks equal work in each step: pack sequences, or group them by length."),
    Advice("replace_link", "link", None, "slow_link",
           "Repair that link, or run without its hosts. `commlens bench --pairs` measures it."),
    Advice("more_microbatches", "bubble", None, "few_microbatches",
           "Cut the same batch into {microbatches} microbatches: in torch.distributed.pipelining, "
           "pass n_microbatches={microbatches} to the schedule. Interleaving shrinks it too."),
    Advice("interleave", "bubble", None, "one_chunk",
           "Give each rank two stages of half the size, under an interleaved schedule such as "
           "torch.distributed.pipelining.ScheduleInterleaved1F1B."),
    Advice("no_grad", "overhead", None, "tracked_parameters",
           "Call {tracking} under torch.no_grad(). It is given parameters, on which each call "
           "leaves one more autograd hook."),
    Advice("broadcast_buffers", "communication", "ddp_buffers", "buffers",
           "If the buffers never change, pass broadcast_buffers=False to DistributedDataParallel, "
           "or in newer torch forward_sync_buffers=False."),
    Advice("no_sync", "communication", "ddp_bucket", "repeated",
           "Run all microbatches but the last under DistributedDataParallel.no_sync()."),
    Advice("set_requires_gradient_sync", "communication", "fsdp_reduce", "repeated",
           "Call FSDPModule.set_requires_gradient_sync(is_last_microbatch) before each microbatch. "
           "The ranks then hold whole gradients until the last."),
    Advice("reshard_after_forward", "communication", "fsdp_unshard", "gathered_again",
           "Pass reshard_after_forward=False to fully_shard{accumulating}, if memory has room for "
           "the whole parameters. That gains {gain} of it."),
    Advice("compress_gradients", "communication", "ddp_bucket", "float32",
           "Halve the bytes with DistributedDataParallel.register_comm_hook(group, hook), where "
           "hook is bf16_compress_hook or fp16_compress_hook. That gains {gain} of it."),
    Advice("less_tensor_parallelism", "communication", None, "tensor_parallel",
           "If a stage's layers fit on one device, drop this dimension from the mesh, and use its "
           "ranks for data parallelism."),
    Advice("one_call", "communication", OWN, "small_ops",
           "Put their tensors into one with torch.cat, and make one call."),
    Advice("async_op", "communication", OWN, "could_overlap",
           "If the compute that follows doesn't need its result, launch it with async_op=True, and "
           "call Work.wait() after that compute."),
)
# fmt: on


def advice_for(kind: str, purpose: str | None, *causes: str | None) -> Advice | None:
    """The first row that fits."""
    fits = (
        row
        for row in ADVICE
        if row.kind in (None, kind) and row.purpose in (None, purpose) and row.cause in causes
    )
    return next(fits, None)
