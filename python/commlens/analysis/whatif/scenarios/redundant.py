"""A step runs ops that it could do without: repeated reductions, buffers, or many small ones."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Floats, Groups, Integers, hashed
from commlens.analysis.whatif.contrasts import SAMPLED_RANKS
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.phase_times import on_step_actor
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.significance import EXPOSED, MIN_GAIN_S, SMALL_BYTES
from commlens.analysis.whatif.simulator import Change
from commlens.analysis.whatif.wording import Wording
from commlens.record.stacks import Stack
from commlens.wording import size_text

_MANY = 10  # small ops in a step. Every job has a few, for its loss and its metrics.
_LAUNCH_S = 0.0002  # what a loop in Python may spend between two ops


@dataclass(frozen=True, kw_only=True)
class RedundantOps(Scenario):
    """The fix takes the ops away."""

    kind = "communication"
    title = "Exposed communication"


@dataclass(frozen=True, kw_only=True)
class RepeatedReductions(RedundantOps):
    """DDP or FSDP2 reduces its gradients in every microbatch. The fix drops all but the last."""

    bottleneck = "gradients that are reduced in every microbatch"

    times: float
    what: str

    def describe(self, words: Wording) -> str:
        return f"the same {self.what} are reduced {self.times:.0f} times per step, by {words.op}"


@dataclass(frozen=True, kw_only=True)
class BroadcastBuffers(RedundantOps):
    """DDP broadcasts a model's buffers before each forward pass, and copies them for that."""

    bottleneck = "DDP's broadcast of buffers"

    size_bytes: int  # per step

    def describe(self, words: Wording) -> str:
        return f"each step sends {size_text(self.size_bytes)} by {words.op}"


@dataclass(frozen=True, kw_only=True)
class SmallOps(RedundantOps):
    """Small ops follow each other with next to no work between. The fix makes them one."""

    bottleneck = "the latency of small ops"

    count: float  # per rank and step

    def healthy_gain_s(self, gain_s: float, step_s: float) -> float:
        return max(EXPOSED * step_s, MIN_GAIN_S)

    def describe(self, words: Wording) -> str:
        return f"{self.count:,.0f} small ops per step follow each other, most of them {words.op}"


def find(model: StepModel) -> Iterator[Scenario]:
    # With ranks absent, a transfer can't be told from a wait for one of them.
    if model.has_steps and model.has_all_ranks:
        yield from _repeated_reductions(model)
        yield from _buffers(model)
        yield from _small_ops(model)


def _on_all_ranks(model: StepModel, rows: Integers) -> Flags:
    flags, operations = np.zeros(len(model.graph), np.bool_), Groups.of(model.graph.operation)
    flags[rows] = True
    return np.asarray(operations.min(flags)[operations.ids])


def _repeated_reductions(model: StepModel) -> Iterator[Scenario]:
    graph, calls = model.graph, model.calls
    is_bucket = (calls.reduces & calls.waits_seen)[graph.call] & graph.bucket
    of_fsdp = model.launches_where(pl.col("purpose") == "fsdp_reduce") & (graph.forward > 0)
    rows, waits = np.flatnonzero(is_bucket & graph.launches | of_fsdp), is_bucket & graph.waits
    rank_step = Groups.of(graph.process_index, graph.step).ids
    backward = np.where(graph.forward >= 0, graph.forward, np.cumsum(waits) - waits)
    passes = Groups.of(rank_step[rows], backward[rows])
    signature = passes.sum(hashed(graph.call[rows])).astype(np.int64)
    same = Groups.of(rank_step[rows[passes.firsts]], signature)
    repeated = np.arange(passes.count) != same.max(np.arange(passes.count))[same.ids]
    dropped = _on_all_ranks(model, rows[repeated[passes.ids]])
    if dropped.any() and 2 * (same.sizes > 1).sum() > model.rank_steps:
        launch = model.fix_ops(dropped)
        copying_s = _copying_s(model, dropped, of_fsdp=of_fsdp[launch])
        copying, _ = model.fix_work(-np.minimum(copying_s, model.work_s))
        yield RepeatedReductions(
            change=copying + Change.without(dropped),
            step_indices=model.every_step,
            launch=launch,
            cause="repeated",
            times=float(np.median(same.sizes[same.sizes > 1])),
            what="gradients" if of_fsdp[launch] else "buckets",
        )


def _copying_s(model: StepModel, dropped: Flags, *, of_fsdp: bool) -> Floats:
    """By segment, the time that goes to copying gradients for the reductions that are dropped."""
    graph, segments = model.graph, model.segments
    if of_fsdp:
        share = dropped.sum() / model.launches_where(pl.col("purpose") == "fsdp_reduce").sum()
        return np.asarray(
            model.sampled_s(lambda stack: stack.has_function("foreach_reduce")) * share
        )
    # After its wait, DDP's backward pass only copies the buckets back. Filling them took as long.
    after = np.flatnonzero((graph.waits & dropped[graph.launch])[:-1]) + 1
    measured = np.unique(graph.process_index[after])[:SAMPLED_RANKS]
    seconds = np.zeros(len(graph))
    for process_index in measured.tolist():
        rows = after[graph.process_index[after] == process_index]
        phases = on_step_actor(model.phases.of(process_index), graph.runs_on_gpu(rows))
        ends_ns = phases.filter(phase="backward")["end_ns"].sort().append(pl.Series([0])).to_numpy()
        rest_s = (
            ends_ns[ends_ns[:-1].searchsorted(graph.free_ns[rows])] - graph.free_ns[rows]
        ) / 1e9
        seconds[rows] = 2 * np.where(rest_s < graph.work_s[rows], rest_s, 0).clip(0)
    each = Groups(segments.of_action, len(segments))
    return segments.spread(each.sum(seconds), each.max(np.isin(graph.process_index, measured)))


def _buffers(model: StepModel) -> Iterator[Scenario]:
    def syncs_buffers(stack: Stack) -> bool:
        return stack.has_function("_sync_buffers")

    ops = model.launches_where(pl.col("purpose") == "ddp_buffers")
    size_bytes = int(model.graph.bytes[ops].sum()) // model.rank_steps
    # Batch norms' statistics are that small, and they do change.
    if size_bytes > SMALL_BYTES:
        copying, _ = model.fix_work(-np.minimum(model.sampled_s(syncs_buffers), model.work_s))
        yield BroadcastBuffers(
            change=copying + Change.without(ops),
            step_indices=model.every_step,
            launch=model.fix_ops(ops),
            cause="buffers",
            size_bytes=size_bytes,
        )


def _small_ops(model: StepModel) -> Iterator[Scenario]:
    graph, calls = model.graph, model.calls
    rows = np.flatnonzero(graph.launches)
    call, size = graph.call[rows], graph.bytes[rows]
    small = (size >= 0) & (size <= SMALL_BYTES) & ~model.has_fix[rows]
    small &= ~(graph.bucket[rows] & calls.waits_seen[call])
    joins = small[:-1] & small[1:] & (np.diff(calls.sequence_key[call]) == 0)
    for key in (calls.op[call], graph.process_index[rows], graph.step[rows]):
        joins &= np.diff(key) == 0
    if not joins.any():
        return
    # Three gaps in four between two lines decide, or one rank's hiccup would split a run.
    pairs = Groups.of(calls.line[call[:-1][joins]], calls.line[call[1:][joins]])
    between_s = np.diff(np.cumsum(graph.work_s)[rows])
    is_short = between_s <= np.maximum(graph.transfer_s[rows[:-1]], _LAUNCH_S)
    close = 4 * pairs.sum(is_short[joins]) >= 3 * pairs.sizes
    dropped = _on_all_ranks(model, rows[:-1][joins][close[pairs.ids]])
    if (count := dropped.sum() / model.rank_steps + 1) >= _MANY:
        # The work of launching the next one goes with each.
        saved_s = np.minimum(graph.work_s, _LAUNCH_S) * np.roll(dropped, 1)
        yield SmallOps(
            change=Change.without(dropped) + Change(work_s=-saved_s),
            is_upper_bound=True,  # one may need the result of the one before
            step_indices=model.every_step,
            launch=model.fix_ops(dropped),
            cause="small_ops",
            count=float(count),
        )
