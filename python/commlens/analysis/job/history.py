"""A whole run's pace and incidents, also of the steps whose events a full record has dropped."""

import itertools
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from commlens.analysis.steps.run_steps import RunSteps
from commlens.record.history import RankIncident
from commlens.tables.job import Tables

_LEAST_LOST_S = 1.0  # four of a healthy host's longest hiccups
_LEAST_REPEATS = 3  # of one cause on the same ranks, which are then one incident that recurs
_OUTSTANDING = 4  # times the median of those, by which one of them stands by itself
_MOST_INCIDENTS = 100


@dataclass(frozen=True)
class Incident:
    """Steps that took far longer than usual."""

    ranks: tuple[int, ...]  # whose compute grew; empty if that of all did, or of none
    first_step: int
    last_step: int
    lost_s: float
    part: str | None  # "compute" or "communication"; None if the waits were not timed
    hosts: tuple[str, ...] = ()
    function: str | None = None  # these two say where most of the lost time went
    site: str | None = None
    times: int = 1  # it came back so often between those steps


@dataclass(frozen=True)
class Stretch:
    """Some steps in a row, and their mean length."""

    first_step: int
    last_step: int
    step_s: float


@dataclass(frozen=True)
class History:
    """What is known of all of a run's steps."""

    steps: int
    first_full_step: int  # from which all ranks' events are on record
    is_whole: bool  # the record has dropped nothing, or has kept a summary of what it dropped
    step_times: tuple[Stretch, ...]
    incidents: tuple[Incident, ...]  # the costliest first


def find_history(tables: Tables, steps: RunSteps) -> History | None:
    if not steps.found or not len(steps.boundaries.step):
        return None
    firsts = steps.boundaries.step[np.diff(steps.boundaries.process_index, prepend=-1) != 0]
    first_full_step = int(firsts.max()) + 1 if tables.dropped and steps.is_marked else 0
    numbers, ends_ns, idle_ns = tables.milestones
    if not steps.is_marked or len(numbers) < 2:
        return History(steps.count, first_full_step, not tables.dropped, (), ())
    # The recorder counts a step for each optimizer that takes its turn.
    rounds = max(round((numbers[-1] + 1) / steps.count), 1)
    lengths_s = np.diff(ends_ns - idle_ns) / 1e9 / np.diff(numbers) * rounds
    bounds = itertools.pairwise((numbers // rounds).tolist())
    stretches = tuple(
        Stretch(min(low + 1, high), high, step_s)
        for (low, high), step_s in zip(bounds, lengths_s.tolist(), strict=True)
    )
    incidents = [_incident(tables, each, rounds) for each in _simultaneous(tables)]
    if len(tables.idle_cuts):  # the recorder takes any wait for work that isn't marked for a loss
        incidents = [
            each for each in incidents if each.ranks and each.site not in tables.idle_sites
        ]
    least_s = max(_LEAST_LOST_S, float(np.median(lengths_s)))
    costly = (each for each in _with_repeats_joined(incidents) if each.lost_s >= least_s)
    worst = sorted(costly, key=lambda each: -each.lost_s)[:_MOST_INCIDENTS]
    return History(steps.count, first_full_step, True, stretches, tuple(worst))


def _simultaneous(tables: Tables) -> Iterator[dict[int, list[RankIncident]]]:
    """A long step is long on all ranks, though on some it may be the next one."""
    each = [(own, index) for index, p in enumerate(tables.processes) for own in p.incidents]
    together: dict[int, list[RankIncident]] = defaultdict(list)
    last = 0
    for own, process_index in sorted(each, key=lambda pair: pair[0].first_step):
        if together and own.first_step > last + 1:
            yield together
            together = defaultdict(list)
        together[process_index].append(own)
        last = max(last, own.last_step)
    if together:
        yield together


def _incident(tables: Tables, parts: dict[int, list[RankIncident]], rounds: int) -> Incident:
    lost_s = statistics.median(sum(each.lost_s for each in own) for own in parts.values())
    work_s = {index: sum(each.work_s or 0 for each in own) for index, own in parts.items()}
    slow = sorted(index for index in parts if 2 * work_s[index] >= lost_s)
    telling = [each for index in slow or parts for each in parts[index]]
    is_timed = all(each.work_s is not None for each in telling)
    largest = max(telling, key=lambda each: each.cause_s)
    cause = largest.cause if slow and 2 * largest.cause_s >= largest.lost_s else None
    named = [tables.processes[index] for index in slow if len(slow) < len(tables.processes)]
    return Incident(
        ranks=tuple(each.rank for each in named),
        first_step=min(each.first_step for each in telling) // rounds,
        last_step=max(each.last_step for each in telling) // rounds,
        lost_s=lost_s,
        part="compute" if slow else "communication" if is_timed else None,
        hosts=tuple(sorted({each.host for each in named})),
        function=cause.name if cause else None,
        site=f"{os.path.basename(cause.file)}:{cause.line}" if cause else None,
    )


def _with_repeats_joined(incidents: Sequence[Incident]) -> Iterator[Incident]:
    alike = defaultdict(list)
    for each in incidents:
        alike[each.ranks, each.site].append(each)
    for (_, site), same in alike.items():
        limit_s = _OUTSTANDING * statistics.median(each.lost_s for each in same)
        repeats = [each for each in same if each.lost_s <= limit_s]
        if site is None or len(repeats) < _LEAST_REPEATS:
            yield from same
            continue
        yield from (each for each in same if each.lost_s > limit_s)
        lost_s = sum(each.lost_s for each in repeats)
        yield replace(
            repeats[0], last_step=repeats[-1].last_step, lost_s=lost_s, times=len(repeats)
        )
