"""All that a report needs of a window, small enough to be sent on and added up."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlens.analysis.arrays import (
    Flags,
    Groups,
    Integers,
    Runs,
    coalesce,
    known,
    non_overlapping_duration,
    only,
)
from commlens.analysis.ops.clocks import Reading
from commlens.analysis.ops.matching import Unusable
from commlens.analysis.steps.run_steps import RunSteps
from commlens.analysis.timeline.building import Timeline
from commlens.analysis.whatif.work_table import RankStepStats
from commlens.analysis.windows.sums import SumAccumulator, Sums, sketch
from commlens.record import layout

BANDWIDTHS = ("algbw", "busbw", "raw_busbw")
MEANS = ("duration_s", "wait_s", "queue_s", "transfer_s", *BANDWIDTHS)
UNIONS = ("for_peers_s", "exposed_s", "active_s", "blocked_s", "in_flight_s")

Values = Iterator[tuple[str, NDArray[Any] | str]]
"""Named columns, made one at a time. One that equals an earlier one is given as that one's name."""


@dataclass(frozen=True)
class Summary:
    """The sums of one window, or of all of them, from which a report is made."""

    # "uses" by process, call, peer and size; "steps"; and a sketch for each of BANDWIDTHS. Each of
    # MEANS is a sum, and has a count under `known_` and its name.
    sums: dict[str, Sums]
    stats: RankStepStats
    unusable: Integers  # counts, by reason
    readings: list[Reading]


def summarise(
    timeline: Timeline, stats: RankStepStats, run_steps: RunSteps, *, exact: bool
) -> Summary:
    events, matches, transfers, own = (
        timeline.ops.events,
        timeline.ops.matches,
        timeline.ops.transfers,
        timeline.ops.own,
    )
    calls = events.calls
    # The margins' events are in groups of their own, which are left out.
    uneven = np.where(transfers.bytes == calls.bytes[events.call], -2, transfers.bytes)
    uses = Groups.of(~own, events.use.ids, uneven)
    del uneven
    firsts = uses.firsts[own[uses.firsts]]
    call, peer, size = events.call[firsts], events.peer[firsts], transfers.bytes[firsts]
    keys = {"process_index": events.process_index[firsts], "call": call, "peer": peer, "size": size}
    sums, kinds = {}, {"kind": calls.kind[call], "size": size}

    def bandwidths() -> Values:
        for name in BANDWIDTHS:
            values = getattr(transfers, name)
            sums[name] = sketch(kinds, uses.ids, values, own, exact=exact)
            yield name, values

    of_uses = _shared_values(timeline), _use_values(timeline, run_steps), bandwidths()
    sums["uses"] = _summed(uses, keys, *of_uses)

    steps = Runs.of(~own, timeline.ops.step)
    step = timeline.ops.step[steps.firsts[own[steps.firsts]]]
    sums["steps"] = _summed(steps, {"step": step}, _shared_values(timeline), _step_values(timeline))

    unusable = np.where(transfers.seen_late, Unusable.END_SEEN_LATE, matches.unusable)
    return Summary(
        sums=sums,
        stats=stats,
        unusable=np.bincount(unusable[own], minlength=len(Unusable) + 1),
        readings=timeline.ops.clocks.readings(),
    )


def merge(summaries: Iterable[Summary]) -> Summary:
    """Takes them in the order of their windows."""
    accumulators: dict[str, SumAccumulator] = defaultdict(SumAccumulator)
    stats, readings, unusable = [], [], []
    for summary in summaries:
        for name, sums in summary.sums.items():
            accumulators[name].add(sums)
        stats.append(summary.stats)
        readings += summary.readings
        unusable.append(summary.unusable)
    totals = {name: accumulator.total() for name, accumulator in accumulators.items()}
    return Summary(totals, np.concatenate(stats), np.sum(unusable, axis=0), readings)


def _summed(groups: Groups, keys: dict[str, Integers], *sources: Values) -> Sums:
    """Of the first groups, for which there are keys."""
    count = len(next(iter(keys.values())))
    sums = {"events": groups.sizes[:count].astype(np.float64)}
    for name, values in itertools.chain(*sources):
        if isinstance(values, str):
            sums[name] = sums[values]
            continue
        sums[name] = (groups.max if name.startswith("max_") else groups.sum)(values)[:count]
        if name in MEANS:
            sums[f"known_{name}"] = sums["events"]
            if np.isnan(sums[name]).any():  # most that are unknown lie in the margins
                unknown = np.isnan(values)
                sums[f"known_{name}"] = sums["events"] - groups.sum(unknown)[:count]
                sums[name] = groups.sum(np.where(unknown, 0, values))[:count]
    return Sums(keys, sums)


def _shared_values(timeline: Timeline) -> Values:
    yield "duration_s", timeline.ops.transfers.duration_s
    yield "unsampled", timeline.ops.events.unsampled
    yield "failed", timeline.ops.events.status == layout.FAILED
    matched, duration_s = timeline.ops.matches.matched, timeline.ops.transfers.duration_s
    is_same = (matched | ~timeline.ops.own).all()
    yield "matched_s", "duration_s" if is_same else np.where(matched, duration_s, 0)
    yield from ((name, getattr(timeline.waits, name)) for name in UNIONS if name != "exposed_s")


def _leads(groups: Groups) -> Flags:
    """One event of each."""
    leads = np.zeros(len(groups.ids), np.bool_)
    leads[groups.firsts] = True
    return leads


def _use_values(timeline: Timeline, steps: RunSteps) -> Values:
    events, transfers, times = timeline.ops.events, timeline.ops.transfers, timeline.ops.times
    yield "operations", _leads(timeline.ops.matches.operations) & timeline.ops.matches.numbered
    numbers = steps.steady_numbers
    steady = (timeline.ops.step >= numbers.min(initial=2**62)) & (
        timeline.ops.step <= numbers.max(initial=-1)
    )
    # An op's exposed time is a part of its duration, which one that failed doesn't have.
    exposed_s = coalesce(np.minimum(timeline.waits.exposed_s, transfers.duration_s), 0)
    yield "exposed_s", exposed_s
    if (steady | ~timeline.ops.own).all():
        yield from {"steady_events": "events", "steady_s": "duration_s"}.items()
        yield from ((f"steady_{name}", name) for name in UNIONS)
    else:
        yield "steady_events", steady
        yield "steady_s", np.where(steady & known(transfers.duration_s), transfers.duration_s, 0)
        unions = {name: getattr(timeline.waits, name) for name in UNIONS} | {"exposed_s": exposed_s}
        yield from ((f"steady_{name}", values * steady) for name, values in unions.items())
    yield "pending", events.status == layout.PENDING
    yield "launch_only", events.timing == layout.TIMINGS.index("launch")
    observed = events.timing == layout.TIMINGS.index("observed")
    by_kernel = events.timing == layout.TIMINGS.index("kernel")
    yield "kernels_dropped", events.columns["channels"].valid & events.ok & ~by_kernel
    yield (
        "upper_bounds",
        observed & known(transfers.duration_s) & events.calls.async_op[events.call],
    )
    yield "max_duration_s", np.fmax(transfers.duration_s, -np.inf)
    measured = transfers.has_raw_busbw
    yield "moved", np.where(measured, transfers.moved, 0)
    if np.array_equal(measured, times.end > times.start) and not transfers.seen_late.any():
        yield "busy_s", "in_flight_s"
    else:
        yield (
            "busy_s",
            non_overlapping_duration(events.process_index, only(measured, times.start), times.end),
        )
    yield from ((name, getattr(transfers, name)) for name in ("wait_s", "queue_s", "transfer_s"))


def _step_values(timeline: Timeline) -> Values:
    events, matches = timeline.ops.events, timeline.ops.matches
    operations, step = matches.operations, timeline.ops.step
    if (step != step[operations.firsts][operations.ids]).any():
        operations = Groups.of(operations.ids, step)
    counted = events.is_message | (_leads(operations) & matches.numbered)
    if not matches.numbered.all():
        # In a group without numbers, the lowest rank's events stand for the operations.
        sequence_keys = Groups.of(matches.sequences.ids, step)
        alone = (sequence_keys.sum(matches.numbered) == 0)[sequence_keys.ids]
        counted |= alone & (
            events.process_index == events.process_index[sequence_keys.firsts][sequence_keys.ids]
        )
    yield "exposed_s", timeline.waits.exposed_s
    yield "count", counted
    yield "bytes", np.maximum(events.calls.bytes, 0).astype(np.float64)[events.call]
    yield "estimated", timeline.waits.estimated
