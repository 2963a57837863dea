"""Reduces one trace to what the tables need. It may run in a fork, so it calls no Polars."""

import bisect
import re
import statistics
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from commlens.errors import InputError
from commlens.readers import common
from commlens.readers.files import naming, rank_in_name
from commlens.readers.progress import Tick
from commlens.readers.traces.events import Group, TraceEvent, TraceEvents
from commlens.readers.traces.file import Trace, read_trace
from commlens.readers.traces.gaps import Gaps
from commlens.readers.traces.overlap import Compute
from commlens.readers.traces.phases import phases_of
from commlens.readers.traces.ranges import ranges_of
from commlens.readers.traces.serving import Pass, passes_of
from commlens.record.fields import MAX_RANKS

_SGLANG_RANK = re.compile(r"\bTP-(\d{1,7})\b(?!.*-PP-)")  # in a file's name, without a pipeline
_PACKED_EVENTS = 2000  # are unpacked at a time
_EVENTS = msgspec.msgpack.Decoder(list[TraceEvent])


@dataclass(eq=False)
class Cycle:
    """What stays in memory of one trace: a process makes one each time that it is profiled."""

    rank: int
    world_size: int | None
    process: tuple[str, int | str | None]
    first_ns: int
    last_ns: int
    has_groupless_host_ops: bool  # among those of which there are only torch's rows
    groups: dict[str, Group]
    steps: list[tuple[int, int, int]]  # with its start and end
    passes: list[Pass]  # an inference engine's, which become its steps once all ranks are known
    overlap_ns: tuple[int, int]  # communication, and the part of it that was hidden
    ranges: dict[str, Any]  # these two by column
    phases: dict[str, Any]
    gaps: Gaps


class Bulk(NamedTuple):
    """What grows with a trace's length."""

    events: list[bytes]  # for `unpack_events`
    compute_ns: bytes  # the start and the end of disjoint intervals


def read_cycle(options: tuple[bool, Tick | None], path: Path) -> tuple[Cycle, Bulk] | str:
    """Reads one trace, or returns a text that says why it can't be used."""
    alone, tick = options
    try:
        trace = read_trace(path, tick or (lambda _: None))
        with naming(path):
            return _cycle_of(trace, alone=alone)
    except InputError as error:
        return str(error)


def unpack_events(packed: bytes) -> list[TraceEvent]:
    return _EVENTS.decode(zlib.decompress(packed))


def _pack_events(events: Sequence[TraceEvent]) -> Iterator[bytes]:
    for first in range(0, len(events), _PACKED_EVENTS):
        yield zlib.compress(msgspec.msgpack.encode(events[first : first + _PACKED_EVENTS]), 1)


def is_stock_host_op(event: TraceEvent) -> bool:
    return event.device == "cpu" and event.origin == "trace"


def _cycle_of(trace: Trace, *, alone: bool) -> tuple[Cycle, Bulk]:
    events = TraceEvents(trace)
    ranks = (
        trace.document.job.rank,
        events.own_rank,
        rank_in_name(trace.path),
        *map(int, _SGLANG_RANK.findall(trace.path.name)),
        0 if alone else None,
    )
    if (rank := next((rank for rank in ranks if rank is not None), None)) is None:
        raise InputError(common.NO_RANK)
    if not 0 <= rank < (trace.document.job.world_size or MAX_RANKS):
        raise InputError(f"its rank, {rank}, is outside its world")
    passes, compute = passes_of(trace), Compute(trace)
    steps = [] if passes else _steps_of(trace, events.builders)
    compute.describe(events.builders, events.rows)
    starts_ns = [start_ns for _, start_ns, _ in steps]
    for event in events.builders:
        event.rank = rank
        index = bisect.bisect(starts_ns, event.launch_ns) - 1
        if index >= 0 and event.launch_ns <= steps[index][2]:
            event.step = steps[index][0]
    spans = trace.spans + trace.kernels + trace.passes
    cycle = Cycle(
        rank=rank,
        world_size=trace.document.job.world_size,
        process=(trace.document.host_name, trace.pid),
        first_ns=trace.ns(min((span.start_us for span in spans), default=0)),
        last_ns=trace.ns(max((span.end_us for span in spans), default=0)),
        has_groupless_host_ops=any(
            event.group_id is None for event in events.builders if is_stock_host_op(event)
        ),
        groups=events.groups,
        steps=steps,
        passes=passes,
        overlap_ns=compute.overlap_ns() if trace.compute else (0, 0),
        gaps=Gaps.of(trace, events),
        ranges=ranges_of(trace, rank),
        phases=phases_of(trace, rank),
    )
    return cycle, Bulk(list(_pack_events(events.builders)), compute.intervals_ns.tobytes())


def _steps_of(trace: Trace, events: list[TraceEvent]) -> list[tuple[int, int, int]]:
    steps = [
        (int(number), trace.ns(span.start_us), trace.ns(span.end_us))
        for span in trace.spans
        for prefix, _, number in [span.name.partition("#")]
        if prefix == "ProfilerStep" and number.isdecimal() and len(number) < 10
    ]
    if (ended := trace.document.ended_steps) is not None:
        return [step for step in steps if step[0] < ended]
    # A profiler that is stopped just after step() leaves the stub of another.
    if len(steps) > 1 and all(event.launch_ns < steps[-1][1] for event in events):
        usual_ns = statistics.median(end - start for _, start, end in steps[:-1])
        return steps[:-1] if steps[-1][2] - steps[-1][1] < usual_ns / 2 else steps
    return steps
