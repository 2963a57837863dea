"""Gathers all that a page needs, cut down to a size that can be drawn."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Floats, Integers
from commlens.analysis.overview.hangs import own_findings, step_of, unfinished_steps
from commlens.analysis.overview.ranks import describe_ranks, groups_by_rank, ops_by_rank
from commlens.analysis.overview.steps import StepEvents, named_ranks, step_events, telling_steps
from commlens.analysis.pipeline import Outcome, Pipeline
from commlens.analysis.stats.report import Report
from commlens.analysis.whatif.findings import ExcessWork

# These keep the charts within the room on the page, and a column at least a pixel wide.
_MOST_CELLS, _MOST_COLUMNS, _MOST_TRAFFIC_ROWS = 1_000_000, 2000, 256


@dataclass(frozen=True)
class StepMap:
    """The page's map of ranks by steps.

    A column is a step or, in a long run, the worst of some that follow each other.
    """

    firsts: Integers
    lasts: Integers
    longest: Integers  # the step of each that took longest
    step_s: Floats  # its length, or NaN
    unfinished: Integers  # the columns with a step in which the job hung or failed
    excess_s: Floats  # by process and column; NaN where nothing was judged


@dataclass(frozen=True)
class Traffic:
    """The bytes that each rank sent to each other one, as the page's matrix."""

    merged: int  # ranks in a row or column
    bytes: Floats  # by sender and receiver; NaN for none, if an end has no record


@dataclass(frozen=True)
class ShownFinding:
    """Where the timeline shows a finding."""

    index: int  # in the report
    step: int | None
    ranks: tuple[int, ...]  # at fault


@dataclass(frozen=True)
class Overview:
    """All that the page shows beyond the report itself."""

    ranks: pl.DataFrame
    ops: pl.DataFrame
    groups: pl.DataFrame
    members: Mapping[str, tuple[range, ...]]
    mean_step_s: float | None  # of which each rank's work is a part
    map: StepMap | None
    traffic: Traffic | None
    named: list[int]  # ranks
    findings: dict[int, ShownFinding]  # by their place in the report
    slowdown_steps: list[int | None]  # the step that best shows each
    steps: Iterator[StepEvents]  # the first is the one to open with


def build_overview(analysis: Pipeline, outcome: Outcome, report: Report) -> Overview:
    excess, durations = outcome.verdict.excess, analysis.steps.durations
    known = np.unique(np.concatenate([durations["step"].to_numpy(), *outcome.steps]))
    known = known[(known >= 0) & analysis.steps.found]
    *of_slowdowns, typical = telling_steps(report, excess, durations)
    # A job's last step has the ops that never ended.
    last = int(known[-1]) if len(known) else None
    findings = {
        index: ShownFinding(index, step if (step := step_of(each)) in known else last, each.ranks)
        for index, each in own_findings(report).items()
    }
    longest = durations.sort("step_s")["step"].tail(1).to_list()
    wanted = [*(each.step for each in findings.values()), *of_slowdowns, typical, *longest, last]
    return Overview(
        ranks=describe_ranks(analysis, report, excess),
        ops=ops_by_rank(analysis, outcome.summary),
        groups=groups_by_rank(analysis),
        members=analysis.tables.members,
        mean_step_s=excess.mean_step_s if excess else None,
        map=_map(known, durations, report, excess, analysis.arrays.ranks) if len(known) else None,
        traffic=_traffic(report),
        named=named_ranks(report),
        findings=findings,
        slowdown_steps=of_slowdowns,
        steps=step_events(analysis, outcome, report, [each for each in wanted if each is not None]),
    )


def _map(
    steps: Integers,
    durations: pl.DataFrame,
    report: Report,
    excess: ExcessWork | None,
    ranks: Integers,
) -> StepMap:
    width = -(-len(steps) // max(min(_MOST_COLUMNS, _MOST_CELLS // len(ranks)), 1))
    opens = np.arange(0, len(steps), width)
    step_s = np.full(len(opens) * width, np.nan)
    step_s[steps.searchsorted(durations["step"].to_numpy())] = durations["step_s"].to_numpy()
    # The ranks that got through such a step gave it a length, but it is the longest of all.
    unfinished = np.flatnonzero(np.isin(steps, unfinished_steps(report)))
    step_s[unfinished] = np.inf
    longest = opens + np.nan_to_num(step_s, nan=-1).reshape(-1, width).argmax(axis=1)
    step_s[unfinished] = np.nan
    cells_s = np.full((len(ranks), len(opens)), np.nan)
    if excess is not None and len(excess.steps):
        columns, firsts = np.unique(steps.searchsorted(excess.steps) // width, return_index=True)
        worst_s = np.maximum.reduceat(excess.seconds, firsts).clip(0)
        cells_s[np.ix_(ranks.searchsorted(excess.ranks), columns)] = worst_s.T
    lasts = steps[np.minimum(opens + width, len(steps)) - 1]
    return StepMap(
        steps[opens],
        lasts,
        steps[longest],
        step_s[longest],
        np.unique(unfinished // width),
        cells_s,
    )


def _traffic(report: Report) -> Traffic | None:
    size = report.world_size
    flows = np.array([(f.sender, f.receiver, f.bytes) for f in report.traffic], float).reshape(
        -1, 3
    )
    flows = flows[((flows[:, :2] >= 0) & (flows[:, :2] < size)).all(axis=1)]
    if not len(flows):
        return None
    merged = -(-size // _MOST_TRAFFIC_ROWS)
    count = -(-size // merged)
    values = np.zeros((count, count))
    np.add.at(values, tuple((flows[:, :2] // merged).astype(np.int64).T), flows[:, 2])
    unseen = np.bincount(np.array(report.ranks) // merged, minlength=count)[:count] == 0
    values[(unseen[:, None] | unseen) & (values == 0)] = np.nan
    return Traffic(merged, values)
