"""Splits each segment of compute into data, forward, backward, the optimizer and the rest."""

import numpy as np
import polars as pl

from commlens.analysis.arrays import Floats, Groups, Integers
from commlens.analysis.timeline.phases import Phases
from commlens.analysis.whatif.graph import StepGraph
from commlens.analysis.whatif.segments import ComputeSegments

# Where phases nest, as in an optimizer's closure, the time counts for the first of them here.
PHASES = ("data", "backward", "forward", "optimizer")


def phase_times(
    graph: StepGraph, segments: ComputeSegments, phases: Phases, measured: Integers
) -> dict[str, Floats]:
    """By segment, the seconds in each of `PHASES` and in "other".

    Only the `measured` processes' phases are read. Their peers get the same shares.
    """
    seconds = np.zeros((len(PHASES), len(graph)))
    for process_index in measured.tolist():
        rows = np.flatnonzero(graph.process_index == process_index)
        own = on_step_actor(phases.of(process_index), graph.runs_on_gpu(rows))
        if len(own):
            seconds[:, rows] = seconds_in_phases(own, graph.free_ns[rows], graph.work_s[rows])
    of_segment = Groups(segments.of_action, len(segments))
    is_measured = of_segment.max(np.isin(graph.process_index, measured))
    times = {
        name: segments.spread(of_segment.sum(each), is_measured)
        for name, each in zip(PHASES, seconds, strict=True)
    }
    return times | {"other": (segments.work_s - sum(times.values())).clip(0)}


def on_step_actor(phases: pl.DataFrame, on_gpu: bool | np.bool_) -> pl.DataFrame:
    """One rank's phases, with the times at which the actor that runs its steps was in them."""
    # A thread that prefetches batches holds no step up.
    threads = phases.filter(pl.col("phase") != "data")["thread"].drop_nulls()
    if len(threads):
        phases = phases.filter(pl.col("thread").is_in(threads.unique().implode()))
    if on_gpu:
        phases = phases.with_columns(start_ns="device_start_ns", end_ns="device_end_ns")
    return phases.select("phase", "start_ns", "end_ns").drop_nulls()


def seconds_in_phases(phases: pl.DataFrame, from_ns: Integers, length_s: Floats) -> Floats:
    """By phase, how much of each span lies in it."""
    starts_ns, ends_ns = phases["start_ns"].to_numpy(), phases["end_ns"].to_numpy()
    edges_ns = np.unique(np.concatenate([starts_ns, ends_ns]))
    edges_s, from_s = (edges_ns - edges_ns[0]) / 1e9, (from_ns - edges_ns[0]) / 1e9
    left_s, seconds = np.diff(edges_s), []
    for name in PHASES:
        own = (phases["phase"] == name).to_numpy()
        begun, ended = (
            np.sort(each[own]).searchsorted(edges_ns[:-1], "right") for each in (starts_ns, ends_ns)
        )
        until_s = np.append(0, np.cumsum(left_s * (begun > ended)))
        left_s = left_s * (begun <= ended)
        to_s = from_s + length_s
        seconds.append(np.interp(to_s, edges_s, until_s) - np.interp(from_s, edges_s, until_s))
    return np.array(seconds)
