"""All that a report needs of a window, small enough to be sent on and added up."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlens.analysis.arrays import Flags, Groups, Integers, Runs, fresh_part, known, only
from commlens.analysis.model.step_stats import RankStepStats
from commlens.analysis.timeline.building import Timeline
from commlens.analysis.timeline.clocks import Reading
from commlens.analysis.timeline.matching import Unusable
from commlens.analysis.timeline.steps import RunSteps
from commlens.analysis.windows.sums import Pile, Sums, sketch
from commlens.record import layout

BANDWIDTHS = ("algbw", "busbw", "raw_busbw")
MEANS = ("duration_s", "wait_s", "queue_s", "transfer_s", *BANDWIDTHS)
UNIONS = ("for_peers_s", "exposed_s", "active_s", "blocked_s", "in_flight_s")

Values = Iterator[tuple[str, NDArray[Any]]]
"""Named columns, made one at a time."""


@dataclass(frozen=True)
class Summary:
    # "uses" by process, call, peer and size; "steps"; and a sketch for each of BANDWIDTHS. Each of
    # MEANS is a sum, and has a count under `known_` and its name.
    sums: dict[str, Sums]
    stats: RankStepStats
    unusable: Integers  # counts, by reason
    readings: list[Reading]


def summarise(
    timeline: Timeline, stats: RankStepStats, run_steps: RunSteps, *, exact: bool
) -> Summary:
    events, matches, phases, own = timeline.events, timeline.matches, timeline.phases, timeline.own
    calls = events.calls
    # The margins' events are in groups of their own, which are left out.
    uneven = np.where(phases.bytes == calls.bytes[events.call], -2, phases.bytes)
    uses = Groups.of(~own, events.use.ids, uneven)
    firsts = uses.firsts[own[uses.firsts]]
    call, peer, size = events.call[firsts], events.peer[firsts], phases.bytes[firsts]
    keys = {"slot": events.slot[firsts], "call": call, "peer": peer, "size": size}
    sums = {"uses": _summed(uses, keys, _shared_values(timeline), _use_values(timeline, run_steps))}

    steps = Runs.of(~own, timeline.step)
    step = timeline.step[steps.firsts[own[steps.firsts]]]
    sums["steps"] = _summed(steps, {"step": step}, _shared_values(timeline), _step_values(timeline))

    kinds = {"kind": calls.kind[call], "size": size}
    for name in BANDWIDTHS:
        sums[name] = sketch(kinds, uses.ids, only(own, getattr(phases, name)), exact=exact)

    unusable = np.where(phases.seen_late, Unusable.END_SEEN_LATE, matches.unusable)
    return Summary(
        sums=sums,
        stats=stats,
        unusable=np.bincount(unusable[own], minlength=len(Unusable) + 1),
        readings=timeline.clocks.readings(),
    )


def merge(summaries: Iterable[Summary]) -> Summary:
    """Takes them in the order of their windows."""
    piles: dict[str, Pile] = defaultdict(Pile)
    stats, readings, unusable = [], [], []
    for summary in summaries:
        for name, sums in summary.sums.items():
            piles[name].add(sums)
        stats.append(summary.stats)
        readings += summary.readings
        unusable.append(summary.unusable)
    totals = {name: pile.total() for name, pile in piles.items()}
    return Summary(totals, np.concatenate(stats), np.sum(unusable, axis=0), readings)


def _summed(groups: Groups, keys: dict[str, Integers], *sources: Values) -> Sums:
    """Of the first groups, for which there are keys."""
    count = len(next(iter(keys.values())))
    sums = {"events": groups.sizes[:count].astype(np.float64)}
    for name, values in itertools.chain(*sources):
        if name in MEANS:
            unknown = np.isnan(values)
            sums[f"known_{name}"] = sums["events"] - groups.sum(unknown)[:count]
            values = np.where(unknown, 0, values) if unknown.any() else values
        sums[name] = (groups.max if name.startswith("max_") else groups.sum)(values)[:count]
    return Sums(keys, sums)


def _shared_values(timeline: Timeline) -> Values:
    yield "duration_s", timeline.phases.duration_s
    yield "unsampled", timeline.events.unsampled
    yield "matched_s", np.where(timeline.matches.matched, timeline.phases.duration_s, 0)
    yield from ((name, getattr(timeline.blocking, name)) for name in UNIONS)


def _leads(groups: Groups) -> Flags:
    """One event of each."""
    leads = np.zeros(len(groups.ids), np.bool_)
    leads[groups.firsts] = True
    return leads


def _use_values(timeline: Timeline, steps: RunSteps) -> Values:
    events, phases, times = timeline.events, timeline.phases, timeline.times
    yield "operations", _leads(timeline.matches.operations) & timeline.matches.numbered
    numbers = steps.steady_numbers
    steady = (timeline.step >= numbers.min(initial=2**62)) & (
        timeline.step <= numbers.max(initial=-1)
    )
    yield "steady_events", steady
    yield "steady_s", np.where(steady & known(phases.duration_s), phases.duration_s, 0)
    yield "steady_exposed_s", np.where(steady, timeline.blocking.exposed_s, 0)
    yield "split_wait_s", np.where(known(phases.transfer_s), phases.wait_s, 0)
    yield "failed", events.status == layout.FAILED
    yield "pending", events.status == layout.PENDING
    yield "launch_only", events.timing == layout.TIMINGS.index("launch")
    observed = events.timing == layout.TIMINGS.index("observed")
    by_kernel = events.timing == layout.TIMINGS.index("kernel")
    yield "kernels_dropped", events.columns["channels"].valid & events.ok & ~by_kernel
    yield "upper_bounds", observed & known(phases.duration_s) & events.calls.async_op[events.call]
    yield "max_duration_s", np.fmax(phases.duration_s, -np.inf)
    measured = known(phases.raw_busbw)
    yield "moved", np.where(measured, phases.moved, 0)
    if np.array_equal(measured, times.end > times.start) and not phases.seen_late.any():
        yield "busy_s", timeline.blocking.in_flight_s
    else:
        yield "busy_s", fresh_part(events.slot, only(measured, times.start), times.end)
    yield from ((name, getattr(phases, name)) for name in MEANS[1:])


def _step_values(timeline: Timeline) -> Values:
    events, matches = timeline.events, timeline.matches
    operations, step = matches.operations, timeline.step
    if (step != step[operations.firsts][operations.ids]).any():
        operations = Groups.of(operations.ids, step)
    counted = events.is_message | (_leads(operations) & matches.numbered)
    if not matches.numbered.all():
        # In a group without numbers, the lowest rank's events stand for the operations.
        lanes = Groups.of(matches.lanes.ids, step)
        alone = (lanes.sum(matches.numbered) == 0)[lanes.ids]
        counted |= alone & (events.slot == events.slot[lanes.firsts][lanes.ids])
    yield "count", counted
    yield "bytes", np.maximum(events.calls.bytes, 0).astype(np.float64)[events.call]
    yield "estimated", timeline.blocking.estimated
