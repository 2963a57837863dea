"""Reads a pipeline's shape off its messages."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Groups, Integers, mode
from commlens.analysis.ops.calls import CallArrays
from commlens.analysis.timeline.phases import Phases
from commlens.analysis.whatif.graph import StepGraph
from commlens.analysis.whatif.phase_times import on_step_actor
from commlens.wording import plural


@dataclass(frozen=True)
class PipelineShape:
    """How a job cuts its model and its batch."""

    stages: int  # the ranks that a microbatch passes through
    microbatches: int
    chunks: int  # of the model on each rank; more than one in an interleaved schedule
    samples: int | None  # in a microbatch, if the messages' shapes tell
    launch: int  # the graph's row of a send from the first stage

    @property
    def text(self) -> str:
        batches = f"{self.microbatches:,} microbatch{'es' * (self.microbatches != 1)}"
        interleaved = f", interleaved {self.chunks} ways" * (self.chunks > 1)
        return f"{batches} on {plural(self.stages, 'stage')}{interleaved}"


def find_pipeline(
    graph: StepGraph,
    stage: Integers,
    process_indices: Integers,
    calls: CallArrays,
    call_fields: pl.DataFrame,
    phases: Phases,
) -> PipelineShape | None:
    """A pipeline's stages have equally many ranks, and the first gets a gradient for each send.

    It takes the `stage` of each of some processes.
    """
    if len(sizes := np.bincount(stage)) < 2 or np.ptp(sizes):
        return None
    process_index = int(process_indices[stage.argmin()])
    own = graph.process_index == process_index
    sends, recvs = (
        np.flatnonzero(own & graph.launches & each[graph.call])
        for each in (calls.sends, calls.receives)
    )
    if not len(sends):
        return None
    launch = int(sends[graph.bytes[sends].argmax()])
    call = call_fields.row(int(graph.call[launch]), named=True)
    if call["purpose"] != "pipeline" and graph.bytes[launch] not in graph.bytes[recvs]:
        return None

    # With v chunks the first rank sends v activations and v - 1 gradients for each microbatch, and
    # runs v backward passes. Those gradients go to the last rank.
    sends = sends[2 * graph.bytes[sends] >= graph.bytes[launch]]  # without masks and the like
    sent = mode(Groups.of(graph.step[sends]).sizes)
    passes = _backward_passes(graph, np.flatnonzero(own), phases.of(process_index))
    onward = sends[graph.peer[sends] == mode(graph.peer[sends])]
    if len(sizes) > 2 or not 0 < passes <= sent:
        passes = mode(Groups.of(graph.step[onward]).sizes)
    microbatches = 2 * passes - sent
    if microbatches < 1 or passes % microbatches:  # a microbatch has several tensors
        microbatches = passes
    samples = None
    if len(shape := (call["input_shapes"] or [[]])[0]) > 1:
        # torch's schedules cut the first dimension. Megatron has the sequence there.
        samples = shape[0] if call["purpose"] == "pipeline" or len(shape) < 3 else min(shape[:2])
    return PipelineShape(len(sizes), microbatches, passes // microbatches, samples, launch)


def _backward_passes(graph: StepGraph, rows: Integers, phases: pl.DataFrame) -> int:
    """In a usual step of one rank. It is 0 if they are not on record."""
    phases = on_step_actor(phases, graph.runs_on_gpu(rows))
    ends_ns: Integers = phases.filter(phase="backward")["end_ns"].sort().to_numpy()
    steps, from_ns = Groups.of(graph.step[rows]), graph.free_ns[rows]
    to_ns = from_ns + (1e9 * graph.work_s[rows]).astype(np.int64)
    return mode(ends_ns.searchsorted(steps.max(to_ns)) - ends_ns.searchsorted(steps.min(from_ns)))
