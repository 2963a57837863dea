"""Single steps with their events, in the order in which they are worth showing."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.event_table import event_table
from commlens.analysis.overview.critical_path import Stretch, critical_path
from commlens.analysis.pipeline import Outcome, Pipeline
from commlens.analysis.stats.report import Report
from commlens.analysis.whatif.findings import ExcessWork, Slowdown

_MOST_EVENTS, _LEAST_RANKS = 60_000, 8  # of one step
_MOST_STEPS = 400  # of one window
_MOST_WINDOWS = 4  # each is read and analysed again


@dataclass(frozen=True)
class StepEvents:
    step: int | None  # None for the whole of a run without steps
    events: pl.DataFrame  # rows of an `event_table`, and each rank's `step_from`
    path: list[Stretch] | None
    ranks: int  # that have events in it, also those that are left out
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
        if excess is None or slowdown.kind in ("link", "communication") or not slowdown.steps:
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
    named = [each.ranks for each in report.findings] + [each.ranks for each in report.slowdowns]
    return [rank for ranks in named for rank in ranks[:4]]


def step_events(
    analysis: Pipeline, outcome: Outcome, report: Report, wanted: list[int]
) -> Iterator[StepEvents]:
    """The `wanted` steps first, and then their neighbours, the nearest first."""
    named = named_ranks(report)
    if not analysis.steps.found or not wanted:
        events = _with_starts(
            event_table(analysis, analysis.timeline(len(analysis.windows) - 1)), None
        )
        if len(events):
            yield _excerpt(None, events, named, whole=len(analysis.windows) == 1)
        return
    by_window: dict[int, dict[int, pl.DataFrame]] = {}
    for step in wanted:
        windows = [index for index, own in enumerate(outcome.steps) if step in own]
        window = windows[len(windows) // 2] if windows else None
        if window is not None and window not in by_window and len(by_window) < _MOST_WINDOWS:
            by_window[window] = _steps_in(analysis, outcome, window, wanted)
    frames = {step: each for steps in by_window.values() for step, each in steps.items()}
    others = sorted(frames.keys() - wanted, key=lambda step: min(abs(step - one) for one in wanted))
    for step in [*dict.fromkeys(wanted), *others]:
        if step in frames:
            yield _excerpt(step, frames[step], named, whole=True)


def _steps_in(
    analysis: Pipeline, outcome: Outcome, window: int, wanted: list[int]
) -> dict[int, pl.DataFrame]:
    """A step that goes on in the next window is in this one's margin."""
    own = outcome.steps[window]
    nearest = np.abs(own[:, None] - wanted).min(axis=1).argsort()[:_MOST_STEPS]
    events = _with_starts(event_table(analysis, analysis.timeline(window)), "step")
    events = events.filter(pl.col("step").is_in(own[nearest].tolist()))
    return {key[0]: frame for key, frame in events.partition_by("step", as_dict=True).items()}


def _with_starts(events: pl.DataFrame, by: str | None) -> pl.DataFrame:
    """A rank's step is taken to begin where it was last busy with an op of the step before."""
    if by is None:
        return events.with_columns(step_from=pl.col("begin").min().over("process"))
    free = pl.coalesce("held_to", "begin").cum_max().shift().over("process")
    first = pl.min_horizontal(pl.col("free"), pl.col("begin")).min().over("process", by)
    return events.with_columns(free=free).with_columns(step_from=first).drop("free")


def _excerpt(
    step: int | None, events: pl.DataFrame, named: list[int], *, whole: bool
) -> StepEvents:
    """Of a large step: the ranks that are named or on its path, and others from all over."""
    path = critical_path(events) if whole and step is not None else None
    present = events["process"].unique().sort().to_list()
    count = max(_MOST_EVENTS * len(present) // len(events), _LEAST_RANKS)
    if count < len(present):
        on_path = sorted(path or (), key=lambda each: each.from_s - each.to_s)
        telling = [*named, *(each.rank for each in on_path)][: count // 2]
        ranks = list(dict.fromkeys([*telling, *present[:: -(-len(present) // count)]]))[:count]
        events = events.filter(pl.col("process").is_in(ranks))
    shown = events.top_k(_MOST_EVENTS, by=pl.col("duration_s").fill_null(np.inf))
    return StepEvents(
        step, shown.sort("process", "begin"), path, len(present), len(events) - len(shown)
    )
