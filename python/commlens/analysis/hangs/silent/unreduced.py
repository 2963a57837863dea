"""Finds parameters that an optimizer updates although nothing reduces their gradients.

The recorder says in which steps less was reduced than was updated. That is a fault only if the
ranks hold replicas of those parameters, and if none of the job's own ops could be keeping them
alike.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from commlens.analysis.chance import LEAST_STEPS
from commlens.analysis.hangs.findings import Advice, Finding, advice_fields
from commlens.analysis.hangs.job import Job
from commlens.analysis.hangs.silent.updates import (
    first_step_of,
    line_of,
    sites_of,
    updates_by_rank,
)
from commlens.record.stacks import Stack
from commlens.record.updates import Reducer, UpdateRun
from commlens.tables.ops import REDUCTIONS, elements
from commlens.wording import plural, ranks_text

_METRIC_ELEMENTS = 16  # an op of no more reduces a loss or a few counts, and not a gradient
_SHOWN_SHAPES = 4

_BYPASSED = Advice(
    "DDP ran no forward pass, so it did not expect a backward pass either.",
    "Call the DDP model, and not its .module or one of that module's methods.",
)
_NOT_SYNCED = Advice(
    "DDP reduces only after a forward pass of its own that is outside no_sync(). Those steps had "
    "none.",
    "Run both passes of the last microbatch outside no_sync(), also where an epoch ends in the "
    "middle of an accumulation, and call the DDP model and not its .module.",
)
_OUTSIDE_DDP = Advice(
    "DDP reduces only the parameters that were in its module, and required gradients, when it was "
    "built{at}.",
    "Build DDP again after unfreezing or adding parameters, and put all that are trained into its "
    "module. If they are meant to differ between ranks, name them to "
    "DDP._set_params_and_buffers_to_ignore_for_model().",
)
_OUTSIDE_FSDP = Advice(
    "FSDP2 reduces only the parameters that fully_shard() has turned into DTensors.",
    "Call fully_shard() on the root module too, after the last parameter has been added.",
)
_BY_HAND = Advice(
    "The job reduces its gradients itself, and those ops leave some out.",
    "Before each step, reduce the gradient of every parameter in the optimizer's param_groups.",
)
_NO_REDUCTION = Advice(
    "The ranks began with the same parameters, and no op reduces their gradients or averages them.",
    "Wrap the model in DDP, or all-reduce every gradient before each step.",
)


class _Traffic(NamedTuple):
    """What kinds of op a rank has run with others. Sizes are in elements."""

    ddp_where: str | None  # the line that built DDP
    has_buckets: bool
    has_batch_norm: bool
    has_fsdp2: bool
    is_model_parallel: bool  # so a parameter that no reducer has may be a shard, stage or expert
    reduces_in_backward: bool  # by hand, or in a communication hook
    by_hand: frozenset[int]  # of the job's own reductions
    copied: frozenset[int]  # of the job's other ops

    @property
    def has_ddp(self) -> bool:
        return self.has_buckets or self.ddp_where is not None

    @property
    def built_at(self) -> str:
        """A record that has wrapped no longer has that line."""
        return f" at {self.ddp_where}" if self.ddp_where else ""


class _Fault(NamedTuple):
    """What is wrong with one run of steps. Ranks and runs that have the same are one finding."""

    parameters: str
    advice: Advice
    suspected: bool


def find_unreduced(job: Job) -> Iterator[Finding]:
    updates = updates_by_rank(job)
    short = [rank for rank, runs in updates.items() if any(run.is_short for run in runs)]
    found: dict[tuple[str, _Fault], dict[int, list[UpdateRun]]] = defaultdict(dict)
    for rank, traffic in _traffic_of(job, short):
        for run in updates[rank]:
            if run.is_short and (fault := _fault_of(job, rank, run, traffic)):
                found[line_of(run), fault].setdefault(rank, []).append(run)
    for (line, fault), runs in found.items():
        yield _finding(job, line, fault, runs)


def _traffic_of(job: Job, ranks: Sequence[int]) -> Iterator[tuple[int, _Traffic]]:
    if not ranks:
        return
    calls = job.tables.calls.filter(pl.col("rank").is_in(ranks), pl.col("group_size") > 1)
    names = "op", "purpose", "stack_id", "where", "thread", "input_shapes"
    known: dict[int, _Traffic] = {}  # most ranks make the same calls
    kinds = calls.with_columns(kind=pl.struct(names).hash()).group_by("rank")
    for rank, key in kinds.agg(pl.col("kind").unique().sum()).sort("rank").rows():
        if key not in known:
            known[key] = _traffic(job, calls.filter(rank=rank).select(names).unique())
        yield rank, known[key]


def _traffic(job: Job, calls: pl.DataFrame) -> _Traffic:
    ddp_where, purposes = None, set(calls["purpose"])
    has_fsdp2 = is_model_parallel = reduces_in_backward = False
    sizes: dict[bool, set[int]] = defaultdict(set)  # by whether they are reduced
    for op, purpose, stack_id, where, thread, shapes in calls.sort("where").iter_rows():
        stack = job.tables.stacks.get(stack_id)
        size = elements(shapes) or 0
        if purpose == "ddp_setup" and stack and stack.has_function("__init__"):
            ddp_where = ddp_where or where
        elif purpose in ("fsdp_reduce", "fsdp_unshard"):
            is_fsdp2 = _is_in(stack, "torch/distributed/fsdp/_fully_shard/")
            has_fsdp2 |= is_fsdp2
            is_model_parallel |= not is_fsdp2  # FSDP1 shards plain tensors
        elif purpose in ("zero_gather", "zero_reduce", "pipeline") or (
            purpose is None and op in ("all_to_all", "send", "recv")
        ):
            is_model_parallel = True
        elif purpose is None and _is_of_a_layer(stack):
            is_model_parallel |= op in REDUCTIONS and size > _METRIC_ELEMENTS
        elif purpose is None:
            sizes[op in REDUCTIONS].add(size)
            # On a GPU, a hook runs on autograd's thread, whose stack has no call of backward().
            reduces_in_backward |= (thread or "").startswith("pt_autograd")
            reduces_in_backward |= stack is not None and stack.has_function("_engine_run_backward")
    return _Traffic(
        ddp_where=ddp_where,
        has_buckets="ddp_bucket" in purposes,
        has_batch_norm="batch_norm" in purposes,
        has_fsdp2=has_fsdp2,
        is_model_parallel=is_model_parallel,
        reduces_in_backward=reduces_in_backward,
        by_hand=frozenset(sizes[True]),
        copied=frozenset(sizes[False]),
    )


def _is_in(stack: Stack | None, path: str) -> bool:
    return stack is not None and any(frame.short_file.startswith(path) for frame in stack.frames)


def _is_of_a_layer(stack: Stack | None) -> bool:
    """Whether a module or an autograd function launched it, on activations."""
    if stack is None or _is_in(stack, "torch/autograd/function.py"):
        return stack is not None
    is_backward = stack.has_function("_engine_run_backward")
    return not is_backward and _is_in(stack, "torch/nn/modules/module.py")


def _fault_of(job: Job, rank: int, run: UpdateRun, traffic: _Traffic) -> _Fault | None:
    if traffic.has_ddp and run.hooked and not _has_reducer_run(run, traffic):
        return _of_idle_reducer(job, rank, run, traffic)
    if not run.plain or traffic.is_model_parallel:
        return None
    if traffic.has_ddp or traffic.has_fsdp2:
        return _of_outsiders(run, traffic)
    return _of_hand_written(job, rank, run, traffic)


def _has_reducer_run(run: UpdateRun, traffic: _Traffic) -> bool:
    """A part will do, as under a compression hook, unless it can only have been SyncBatchNorm's."""
    can_reduce = traffic.has_buckets or traffic.reduces_in_backward or not traffic.has_batch_norm
    return run.reducer is Reducer.ALL or (run.reducer is Reducer.PART and can_reduce)


def _are_all_among(run: UpdateRun, sizes: frozenset[int]) -> bool:
    return bool(run.shapes) and all(elements([shape]) in sizes for shape in run.shapes)


def _averages(run: UpdateRun, elements: int, traffic: _Traffic) -> bool:
    """Whether the job reduces tensors of these parameters' very sizes, as local SGD does.

    Small ones could be its metrics, unless a hook reduces them.
    """
    whole = {elements, run.hooked + run.plain + run.assigned}
    is_found = bool(whole & traffic.by_hand) or _are_all_among(run, traffic.by_hand)
    return is_found and (elements > _METRIC_ELEMENTS or traffic.reduces_in_backward)


def _may_reduce(run: UpdateRun, elements: int, traffic: _Traffic) -> bool:
    """Whether the job's own reductions could be of these parameters, in pieces or compressed."""
    large = [each for each in traffic.by_hand if each > _METRIC_ELEMENTS]
    return run.by_hand > _METRIC_ELEMENTS or sum(large) >= elements


def _of_idle_reducer(job: Job, rank: int, run: UpdateRun, traffic: _Traffic) -> _Fault | None:
    if _averages(run, run.hooked, traffic):
        return None
    runs = job.processes[rank].updates
    has_run = any(each.hooked and each.reducer is not Reducer.NOTHING for each in runs)
    was_called = (has_run and traffic.has_buckets) or _forward_passes(job, rank) != 0
    # A job that stays in no_sync() may exchange its gradients in a way of its own, and local SGD
    # looks the same until it first averages.
    may_exchange = not job.has_ended(rank) or max(traffic.copied, default=0) > _METRIC_ELEMENTS
    suspected = _may_reduce(run, run.hooked, traffic) or (
        was_called and may_exchange and _is_for_good(job, rank, run)
    )
    parameters = f"the parameters of the DDP model{traffic.built_at}"
    return _Fault(parameters, _NOT_SYNCED if was_called else _BYPASSED, suspected)


def _forward_passes(job: Job, rank: int) -> int | None:
    """How many DDP had begun by the rank's last op."""
    last = job.last_rows.get(rank)
    return job.tables.launches["forward"][last.position] if last else None


def _is_for_good(job: Job, rank: int, run: UpdateRun) -> bool:
    """Whether it is its optimizer's last run."""
    runs = job.processes[rank].updates
    return run is next(each for each in reversed(runs) if each.optimizer == run.optimizer)


def _of_outsiders(run: UpdateRun, traffic: _Traffic) -> _Fault | None:
    # A model that is trained before or after the distributed one is no part of it.
    is_apart = not (run.hooked or run.assigned) and len(run.passes) == 1
    if is_apart or _averages(run, run.plain, traffic):
        return None
    advice = _OUTSIDE_FSDP if traffic.has_fsdp2 else _OUTSIDE_DDP
    is_copied = run.plain > _METRIC_ELEMENTS and _are_all_among(run, traffic.copied)
    return _Fault(
        _tensors_text(run),
        Advice(advice.cause.format(at=traffic.built_at), advice.fix),
        is_copied or _may_reduce(run, run.plain, traffic),
    )


def _of_hand_written(job: Job, rank: int, run: UpdateRun, traffic: _Traffic) -> _Fault | None:
    """Only its earlier steps, or ops of its parameters' very sizes, show that it has replicas."""
    is_lasting = _is_for_good(job, rank, run) and run.steps >= LEAST_STEPS
    has_changed, is_some = run.steps_by_hand >= LEAST_STEPS, run.by_hand > _METRIC_ELEMENTS
    if not is_lasting or run.plain <= _METRIC_ELEMENTS:
        return None
    if not (has_changed and is_some) and _averages(run, run.plain, traffic):
        return None
    if is_some:
        sizes = {elements([shape]) or 0 for shape in run.shapes}
        matches = max(sizes & traffic.by_hand, default=0) > _METRIC_ELEMENTS
        part = f"{run.plain - run.by_hand:,} of {run.plain:,} elements of parameters"
        return _Fault(part, _BY_HAND, not has_changed) if has_changed or matches else None
    # Where nothing is reduced, local SGD may have yet to average.
    began_alike = _are_all_among(run, traffic.copied) and not _may_reduce(run, run.plain, traffic)
    return _Fault(_tensors_text(run), _NO_REDUCTION, True) if has_changed or began_alike else None


def _tensors_text(run: UpdateRun) -> str:
    shapes = ", ".join(str(list(shape)) for shape in run.shapes[:_SHOWN_SHAPES])
    more = " and others" * (len(run.shapes) > _SHOWN_SHAPES)
    noun = "shape" if len(run.shapes) == 1 else "shapes"
    return f"{plural(run.tensors, 'parameter')} ({noun} {shapes}{more})"


def _finding(job: Job, line: str, fault: _Fault, runs: dict[int, list[UpdateRun]]) -> Finding:
    step, rank = min((first_step_of(job, rank, own[0]), rank) for rank, own in runs.items())
    own = runs[rank]
    steps = plural(sum(run.steps for run in own), "step")
    is_lasting = len(own) == 1 and _is_for_good(job, rank, own[0])
    when = f"from step {step} on ({steps})" if is_lasting else f"in {steps}, first in step {step}"
    return Finding(
        kind="mismatch",
        field="unreduced",
        ranks=tuple(runs),
        message=f"On {ranks_text(runs)}, the optimizer at {line} updates {fault.parameters} with "
        f"gradients that nothing has reduced, {when}. So the ranks' weights diverge.",
        # One rank may train a model that no other has, and any may reduce in a way that is unseen.
        suspected=fault.suspected or len(runs) == 1 or rank in job.tables.unseen_ranks,
        step=step,
        **sites_of(own[0]),
        **advice_fields(fault.advice),
    )
