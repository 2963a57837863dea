"""Keeps a verdict honest where ranks also meet in communication that is not recorded.

A rank that waits there seems to compute. So it may look as slow as the rank that it waits for, and
a job in which all ranks wait for one may look balanced.
"""

import dataclasses

import numpy as np
import polars as pl

from commlens.analysis.causes.attribution import LEAST_SHARE, SIGMAS
from commlens.analysis.causes.explanation import LEAST_SAMPLES, explain
from commlens.analysis.causes.probes import UNSAMPLED
from commlens.analysis.causes.sentences import frame_text
from commlens.analysis.whatif.contrasts import SAMPLED_RANKS, SlowVsBaseline
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.record.stacks import Stack
from commlens.wording import ranks_text, time_text

# A wait can pass for either of these causes, but not for a loader or a collection.
_MAY_BE_A_WAIT = (None, "code", "device")


def without_waiters(scenario: Scenario, model: StepModel, unseen_ranks: list[int]) -> Scenario:
    """Of ranks that are late together, only those stay named whose cause can't be a wait."""
    named, contrast = scenario.rank_indices, scenario.contrast
    may_wait = np.isin(model.ranks[named], unseen_ranks)
    if contrast is None or len(named) < 2 or not may_wait.any():
        return scenario
    for place in np.flatnonzero(may_wait)[:SAMPLED_RANKS]:
        own = contrast._replace(slow=contrast.slow & (model.segments.rank_index == named[place]))
        cause = explain(own.spans(model.graph, model.segments), model.activity).main_kind
        may_wait[place] = cause in _MAY_BE_A_WAIT
    if not may_wait.all():
        theirs = np.isin(model.segments.rank_index, named[~may_wait])
        contrast = contrast._replace(slow=contrast.slow & theirs)
    return dataclasses.replace(
        scenario, rank_indices=named[~may_wait], may_be_waiting=named[may_wait], contrast=contrast
    )


def _user_line(stack: Stack) -> str | None:
    return frame_text(stack.frames[stack.user_frames[0]]) if stack.user_frames else None


def doubt_from_stacks(model: StepModel) -> str | None:
    """Peer ranks that do different things, and still take equally long, wait for each other."""
    members, segments, activity = max(model.peers.members, key=len), model.segments, model.activity
    if len(members) < 2 or not activity.is_sampled(model.table.process_indices[members[0]]):
        return None
    theirs = np.isin(segments.rank_index, members)
    spans = SlowVsBaseline(theirs, theirs & False).spans(model.graph, segments)
    if spans.is_empty():
        return None
    probes, resolution_s = activity.probe(spans)
    on_host = probes.filter(pl.col("kind") != "device", pl.col("stack") != UNSAMPLED)
    functions = pl.Series(list(map(_user_line, activity.stacks)), dtype=pl.String)
    times = (
        on_host.with_columns(function=functions.gather(on_host["stack"]))
        .drop_nulls("function")
        .group_by("function", "process_index")
        .agg(time_s=(pl.col("length_s") * (1 - pl.col("wait"))).sum())
        .pivot("process_index", index="function", values="time_s", sort_columns=True)
        .fill_null(0)
        .sort("function")
    )
    if len(times) < 2 or times.width < 3:
        return None
    steps, times_s = len(np.unique(model.graph.step)), times.drop("function").to_numpy()
    # Each function's time beyond the rank that spends least there, and beyond the samples' error.
    more_s = times_s - times_s.min(axis=1, keepdims=True)
    error_s = SIGMAS * np.sqrt(2 * times_s * resolution_s)
    least_s = max(LEAST_SHARE * model.step_s * steps, LEAST_SAMPLES * resolution_s)
    more_s *= more_s - error_s >= least_s
    first, one = np.unravel_index(more_s.argmax(), more_s.shape)
    instead_s = more_s * (more_s[:, [one]] == 0) * (more_s[[first]] == 0)
    second, other = np.unravel_index(instead_s.argmax(), more_s.shape)
    if not instead_s.any():
        return None
    ranks = [activity.rank_of(int(times.columns[1 + each])) for each in (one, other)]
    return (
        f"{ranks_text(ranks[:1])} spends {time_text(more_s[first, one] / steps)} per step in "
        f"{times['function'][int(first)]} where {ranks_text(ranks[1:])} is in "
        f"{times['function'][int(second)]}, and yet they finish together, so one may be waiting "
        "for the other in communication that is not recorded"
    )
