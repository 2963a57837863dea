"""Chooses the steps of a long run that are replayed, and cuts them into blocks.

A replay is sequential in depth only, so blocks of steps are replayed side by side, each from where
its ranks stood in the record.
"""

import itertools
from typing import NamedTuple

import numpy as np

from commlens.analysis.arrays import Floats, Integers
from commlens.analysis.chance import LEAST_STEPS
from commlens.analysis.whatif.work_table import RankStepStats, WorkTable

_SAMPLED_EVENTS = 200_000  # which take about a second to simulate
_SPANS = 10  # enough to cover a run, and few since each is read and aligned by itself
_BLOCK_OPS = 500  # of one rank. The simulator takes a turn of a Python loop for each.
_LONG_STEP = 1.1  # times the median, which jitter stays under


class Sample(NamedTuple):
    """The steps that are simulated, with a row for each."""

    steps: Integers
    span: Integers  # steps that are read together
    block: Integers
    weight: Floats  # how many of the run's steps it stands for


def choose_sample(table: WorkTable) -> Sample:
    count, events = len(table.steps), max(table.events.sum(), 1)
    span, weight = np.zeros(count, np.int64), np.ones(count)
    if (wanted := max(count * _SAMPLED_EVENTS // events, LEAST_STEPS)) < count:
        length = wanted if wanted < 2 * LEAST_STEPS else max(wanted // _SPANS, LEAST_STEPS)
        span = np.arange(count) // length
        weight = _draw(span, table.step_s, wanted // length)[span]
    rows = np.flatnonzero(weight)
    length = max(_BLOCK_OPS * count * len(table.process_indices) // events, 1)
    opens = ~table.follows[rows] | (np.diff(span[rows], prepend=-1) != 0)
    since_open = np.arange(len(rows)) - np.flatnonzero(opens)[np.cumsum(opens) - 1]
    block = np.cumsum(since_open % length == 0) - 1
    return Sample(table.steps[rows], span[rows], block, weight[rows])


def _draw(span: Integers, step_s: Floats, count: int) -> Floats:
    """A weight by span, or 0. Half of the draws go by lost time, so a rare pause is among them."""
    sizes = np.bincount(span)
    usual_s = np.median(step_s)
    lost_s = np.bincount(span, np.maximum(step_s - _LONG_STEP * usual_s, 0))
    share = sizes / sizes.sum() + lost_s / max(lost_s.sum(), 0.01 * usual_s * len(step_s))
    order = np.argsort(share, kind="stable")
    share /= share.sum()
    drawn = order[np.cumsum(share[order]).searchsorted((np.arange(count) + 0.5) / count)]
    return np.asarray(np.bincount(drawn, minlength=len(sizes)) / (count * share))


def span_bounds(
    sample: Sample, stats: RankStepStats, processes: int
) -> list[tuple[Integers, Integers]]:
    """For each span, the numbers of each process's events in it and in the step before."""
    numbers, bounds = np.unique(stats["step"]), []
    cuts = [0, *(np.flatnonzero(np.diff(sample.span)) + 1), len(sample.span)]
    for first, end in itertools.pairwise(cuts if len(sample.span) else ()):
        low = numbers[max(numbers.searchsorted(sample.steps[first]) - 1, 0)]
        rows = stats[(stats["step"] >= low) & (stats["step"] <= sample.steps[end - 1])]
        rows = rows[rows["events"] > 0]
        lows, highs = np.full(processes, 2**62), np.zeros(processes, np.int64)
        np.minimum.at(lows, rows["process_index"], rows["first"])
        np.maximum.at(highs, rows["process_index"], rows["first"] + rows["span"] + 1)
        bounds.append((lows, highs))
    return bounds
