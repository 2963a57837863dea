"""Reads what the ops of one rank, the lead, show about its steps. A long rank is read in parts."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Floats, Groups, Integers, mode
from commlens.analysis.ops.calls import RunArrays
from commlens.analysis.ops.events import Events
from commlens.analysis.steps.contents import StepContents
from commlens.analysis.steps.period import Period, find_period
from commlens.analysis.steps.rank_ops import RankOps
from commlens.analysis.steps.tokens import token_ends
from commlens.tables.store import NO_BOUND, Excerpt, SparseIndex

_SLICE_OPS = 256  # about as many as a step has, and what the recorder takes for one
_PART_EVENTS = 1_000_000  # take about 250 MiB, and hold enough steps to show the usual one


class Lead(NamedTuple):
    """What is known of the lead before its events are read."""

    arrays: RunArrays
    ranges: pl.DataFrame
    serves: bool  # the job is known to wait for work, as a server does
    source: str | None  # of its steps, unless they must be inferred
    ends_ns: Integers  # of those steps


class StepColumns(NamedTuple):
    """Each has a value for each of the lead's steps."""

    end_ns: Integers
    is_skipped: Flags  # by the optimizer, so that only the ops show it
    between_s: Floats  # of its time, before it began
    main_call: Integers  # that moves most of its bytes, or -1
    reached_ns: Integers  # when the last op that was launched by its end began


class LeadSteps(NamedTuple):
    """The lead's steps, or those of a part of its events."""

    columns: StepColumns
    found: bool  # or else they are mere slices
    first_last: int  # if they are inferred, the number of the op that ends the first
    sure: bool
    closing_line: int | None
    settled: int
    microbatches: int | None
    uses_gpu: bool
    last_ok_ns: int  # the launch of the last op that finished on a GPU
    unfinished_ns: Integers  # and those of the later ones, which did not


ReadPart = Callable[[Lead, int, int], LeadSteps]
"""Has `steps_in` called on the lead's events from one number up to another."""


def read_lead(lead: Lead, index: SparseIndex, read: ReadPart) -> LeadSteps:
    """Each part after the first begins within a step that the one before it has."""
    is_inferred = lead.source is None
    parts = list((_inferred_parts if is_inferred else _parts)(lead, index, read))
    parts = parts[::-1] if is_inferred else parts
    found = [part for part in parts if part.found] or parts
    columns = [found[0].columns]
    for before, part in itertools.pairwise(each.columns for each in found):
        own = part.end_ns > max(before.end_ns[-1], part.end_ns[0])
        columns.append(StepColumns._make(column[own] for column in part))
    lines = {part.closing_line for part in found}
    return found[0]._replace(
        columns=StepColumns._make(map(np.concatenate, zip(*columns, strict=True))),
        sure=len(lines) == 1 and all(part.sure and part.found == found[0].found for part in parts),
        closing_line=lines.pop() if len(lines) == 1 else None,
        uses_gpu=any(part.uses_gpu for part in parts),
        last_ok_ns=max(part.last_ok_ns for part in parts),
        unfinished_ns=np.concatenate([part.unfinished_ns for part in parts]),
    )


def _parts(lead: Lead, index: SparseIndex, read: ReadPart) -> Iterator[LeadSteps]:
    """Cuts the events where steps end, as nearly as the index tells that."""
    count, ends_ns = -(-index.events // _PART_EVENTS), np.maximum.accumulate(lead.ends_ns)
    launch_ns = np.maximum.accumulate(index.launch_ns)
    cuts = np.unique(ends_ns.searchsorted(launch_ns[np.arange(1, count) * len(launch_ns) // count]))
    cuts = cuts[(cuts > 0) & (cuts < len(ends_ns))]
    entries = launch_ns.searchsorted(ends_ns[cuts - 1], "right")
    lows = [0, *index.numbers[(entries - 1).clip(0)].tolist()]
    highs = [*np.append(index.numbers, NO_BOUND)[entries + (entries == 0)].tolist(), NO_BOUND]
    for first, end, low, high in zip([1, *cuts], [*cuts, None], lows, highs, strict=True):
        yield read(lead._replace(ends_ns=lead.ends_ns[first - 1 : end]), low, high)


def _inferred_parts(lead: Lead, index: SparseIndex, read: ReadPart) -> Iterator[LeadSteps]:
    """Goes backwards, and ends each part with a step, so that all take the same op for its end."""
    stride, high = SparseIndex.stride(index.events), NO_BOUND
    while True:
        entries = int(index.numbers.searchsorted(high))
        count = -(-min(entries * stride, index.events) // _PART_EVENTS)
        low = int(index.numbers[entries - -(-entries // count)])
        yield (part := read(lead, low, high))
        if low == index.numbers[0]:
            return
        middle = (low + index.numbers[entries - 1]) // 2
        high = part.first_last + 1 if part.found and part.first_last < middle else low


def steps_in(lead: Lead, excerpt: Excerpt) -> LeadSteps:
    """Looks at some of the lead's events, of which there must be at least one."""
    events = Events(excerpt(), lead.arrays)
    ops, ends_ns, skipped_ns = RankOps.of(events), lead.ends_ns, np.zeros(0, np.int64)
    found, sure, first_last, closing_line = True, True, 0, None
    if lead.source is None:
        period = _period_of(events, ops, serves=lead.serves)
        slices = np.union1d(np.arange(0, len(events) - 1, _SLICE_OPS), [len(events) - 1])
        lasts, sure = period or (slices, True)
        found, first_last = period is not None, int(events.number[lasts[0]])
        ends_ns = np.maximum.accumulate(ops.end_ns[lasts])
        closing_line = _closing_line(events.calls.line[events.call], lasts) if found else None
    elif lead.source == "optimizer":
        skipped_ns = StepContents(ops, ends_ns, lead.ranges).skipped_ends_ns()
    places = ends_ns.searchsorted(skipped_ns)
    is_skipped = np.insert(np.zeros(len(ends_ns), np.bool_), places, True)
    ends_ns = np.insert(ends_ns, places, skipped_ns)
    contents = StepContents(ops, ends_ns, lead.ranges) if found else None
    reached_ns = np.append(0, np.maximum.accumulate(ops.begin_ns))
    on_gpu = ~events.calls.on_host[events.call]
    last_ok_ns = int(ops.launch_ns[on_gpu & events.ok].max(initial=0))
    by_optimizer, none = lead.source == "optimizer", np.full(len(ends_ns), -1)
    return LeadSteps(
        columns=StepColumns(
            end_ns=ends_ns,
            is_skipped=is_skipped,
            between_s=contents.between_s(by_optimizer=by_optimizer) if contents else none * 0.0,
            main_call=_main_calls(ends_ns, ops, events.call)
            if found and not by_optimizer
            else none,
            reached_ns=reached_ns[ops.launch_ns.searchsorted(ends_ns, "right")],
        ),
        found=found,
        first_last=first_last,
        sure=sure,
        closing_line=closing_line,
        settled=contents.settled if contents else 0,
        microbatches=contents.microbatches if contents and lead.source else None,
        uses_gpu=bool(on_gpu.any()),
        last_ok_ns=last_ok_ns,
        unfinished_ns=ops.launch_ns[on_gpu & ~events.ok & (ops.launch_ns >= last_ok_ns)],
    )


def _period_of(events: Events, ops: RankOps, *, serves: bool) -> Period | None:
    telling = np.flatnonzero(~events.calls.is_engine_kernel[events.call])
    if not len(telling) or (period := find_period(ops.take(telling))) is None:
        return None
    lasts = token_ends(ops.take(telling), period.lasts) if serves else period.lasts
    return period._replace(lasts=telling[lasts])


def _closing_line(lines: Integers, lasts: Integers) -> int | None:
    line = mode(lines[lasts])
    return None if (lines[lasts[:-1] + 1] == line).any() else line


def _main_calls(ends_ns: Integers, ops: RankOps, call: Integers) -> Integers:
    place = np.maximum.accumulate(ends_ns).searchsorted(ops.launch_ns)
    cells, main_call = Groups.of(place, call), np.full(len(ends_ns) + 1, -1)
    order = cells.firsts[np.argsort(cells.sum(ops.bytes), kind="stable")]
    main_call[place[order]] = call[order]  # of a step's calls, the largest is stored last
    return main_call[:-1]
