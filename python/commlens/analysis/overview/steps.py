"""Single steps with their events, in the order in which they are worth showing."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.event_table import event_table
from commlens.analysis.overview.hangs import own_findings, with_findings
from commlens.analysis.pipeline import Outcome, Pipeline
from commlens.analysis.stats.report import Report
from commlens.analysis.timeline.building import Timeline
from commlens.analysis.whatif.critical_paths import CriticalPaths
from commlens.analysis.whatif.findings import ExcessWork, Slowdown
from commlens.analysis.whatif.scenarios import SCENARIOS
from commlens.analysis.whatif.simulator import PathPart

_MOST_EVENTS = 60_000  # of one step, which a browser still draws at once
_LEAST_RANKS = 8  # a host's worth, however many events they have
_NAMED_RANKS = 4  # of one finding, which leaves rows of the timeline for the others
_MOST_STEPS = 400  # of one window, since the page has no room for more
_MOST_WINDOWS = 4  # each is read and analysed again


_OF_UNEVEN_WORK = {each.kind for each in SCENARIOS if each.balances}
_Step = tuple[pl.DataFrame, CriticalPaths]


@dataclass(frozen=True)
class StepEvents:
    """One step, as the page draws it."""

    step: int | None  # None for the whole of a run without steps
    events: pl.DataFrame  # rows of an `event_table`, with `late_rank` and the findings
    path: list[PathPart] | None
    ranks: list[int]  # that have events in it, also those that are left out
    left_out: int  # events of the ranks that are shown


def telling_steps(
    report: Report, excess: ExcessWork | None, durations: pl.DataFrame
) -> list[int | None]:
    """The step that best shows each slowdown, and then a typical one. None if there is none."""
    lengths_s = dict(durations.rows())
    warm = (
        sorted(lengths_s)[report.steps.warmup - 1 :]
        if report.steps and report.steps.warmup
        else list(lengths_s)
    )

    def typical(steps: list[int]) -> int | None:
        steps = sorted((step for step in steps if step in lengths_s), key=lengths_s.__getitem__)
        return steps[len(steps) // 2] if steps else None

    def best_of(slowdown: Slowdown) -> int | None:
        if excess is None or not slowdown.steps or slowdown.kind not in _OF_UNEVEN_WORK:
            return typical(list(slowdown.steps))
        rows = np.isin(excess.steps, slowdown.steps)
        seconds = excess.seconds[rows].clip(0)
        named = np.isin(excess.ranks, slowdown.ranks) | (not slowdown.ranks)
        # Where its ranks stand out most from all others, for the step's length.
        lead_s = seconds[:, named].max(axis=1) - seconds[:, ~named].max(axis=1, initial=0)
        steps = excess.steps[rows].tolist()
        return int(steps[int((lead_s / [lengths_s[step] for step in steps]).argmax())])

    return [*map(best_of, report.slowdowns), typical(warm) if warm else None]


def named_ranks(report: Report) -> list[int]:
    """A few of each finding and slowdown."""
    named = [each.ranks for each in own_findings(report).values()]
    named += [each.ranks for each in report.slowdowns]
    return [rank for ranks in named for rank in ranks[:_NAMED_RANKS]]


def step_events(
    analysis: Pipeline, outcome: Outcome, report: Report, wanted: list[int]
) -> Iterator[StepEvents]:
    """The `wanted` steps first, and then their neighbours, the nearest first."""
    named = named_ranks(report)
    if not analysis.steps.found or not wanted:
        events = _events(analysis, analysis.timeline(len(analysis.windows) - 1), report)
        if len(events):
            yield _excerpt(None, events, None, named)
        return
    by_window: dict[int, dict[int, _Step]] = {}
    for step in wanted:
        windows = [index for index, own in enumerate(outcome.steps) if step in own]
        window = windows[len(windows) // 2] if windows else None
        if window is not None and window not in by_window and len(by_window) < _MOST_WINDOWS:
            by_window[window] = _steps_in(analysis, outcome, report, window, wanted)
    found = {step: each for steps in by_window.values() for step, each in steps.items()}
    others = sorted(found.keys() - wanted, key=lambda step: min(abs(step - one) for one in wanted))
    for step in [*dict.fromkeys(wanted), *others]:
        if step in found:
            events, paths = found[step]
            yield _excerpt(step, events, paths.of(step), named)


def _events(analysis: Pipeline, timeline: Timeline, report: Report) -> pl.DataFrame:
    events = with_findings(event_table(analysis, timeline), report)
    return events.with_columns(late_rank=pl.col("process").gather(pl.col("late")))


def _steps_in(
    analysis: Pipeline, outcome: Outcome, report: Report, window: int, wanted: list[int]
) -> dict[int, _Step]:
    """A step that goes on in the next window is in this one's margin."""
    own, timeline = outcome.steps[window], analysis.timeline(window)
    nearest = own[np.abs(own[:, None] - wanted).min(axis=1).argsort()[:_MOST_STEPS]]
    events = _events(analysis, timeline, report).filter(pl.col("step").is_in(nearest.tolist()))
    paths, frames = CriticalPaths(timeline, nearest), events.partition_by("step", as_dict=True)
    return {key[0]: (frame, paths) for key, frame in frames.items()}


def _excerpt(
    step: int | None, events: pl.DataFrame, path: list[PathPart] | None, named: list[int]
) -> StepEvents:
    """Of a large step: the ranks that are named or on its path, and others from all over."""
    present = events["process"].unique().sort().to_list()
    count = max(_MOST_EVENTS * len(present) // len(events), _LEAST_RANKS)
    if count < len(present):
        on_path = sorted(path or (), key=lambda each: each.from_s - each.to_s)
        marked = events.drop_nulls("mention").sort("mention")["process"].head(_NAMED_RANKS)
        telling = [*named, *marked, *(each.rank for each in on_path)][: count // 2]
        ranks = list(dict.fromkeys([*telling, *present[:: -(-len(present) // count)]]))[:count]
        events = events.filter(pl.col("process").is_in(ranks))
    worth = pl.when(pl.col("finding").is_null()).then("duration_s").fill_null(np.inf)
    shown = events.top_k(_MOST_EVENTS, by=worth)
    return StepEvents(step, shown.sort("process", "begin"), path, present, len(events) - len(shown))
