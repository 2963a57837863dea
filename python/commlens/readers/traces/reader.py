"""Turns torch.profiler traces into the tables of one attempt."""

import bisect
import functools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from commlens.errors import InputError, nothing_usable
from commlens.readers import common
from commlens.readers.attempts import CLOCK_SLACK_NS, choose_attempt
from commlens.readers.common import EventBuilder
from commlens.readers.files import naming, plain_name, rank_in_name
from commlens.readers.progress import Tick
from commlens.readers.protocol import Request
from commlens.readers.traces.events import Group, TraceEvents
from commlens.readers.traces.file import Trace, read_trace
from commlens.readers.traces.gaps import Gaps, describe_gaps
from commlens.readers.traces.order import Period, guess_groups, number_ops
from commlens.readers.traces.overlap import Compute
from commlens.readers.traces.phases import phases_of
from commlens.readers.traces.ranges import optimizer_rounds, ranges_of
from commlens.readers.traces.serving import Pass, number_passes, passes_of, step_at
from commlens.record.column import Integers
from commlens.record.fields import MAX_RANKS
from commlens.tables.job import Advice, Tables
from commlens.tables.process import Process
from commlens.tables.schemas import COMPUTE_SCHEMA, RANGE_SCHEMA, STEP_SCHEMA
from commlens.tables.store import FrameStore
from commlens.wording import ranks_text
from commlens.workers import InTurn, Threads


@dataclass
class _Cycle:
    """One trace: a process makes one each time that it is profiled."""

    rank: int
    world_size: int | None
    process: tuple[str, int | str | None]
    first_ns: int
    last_ns: int
    events: list[EventBuilder]
    groups: dict[str, Group]
    steps: list[tuple[int, int, int]]  # with its start and end
    passes: list[Pass]  # an inference engine's, which become its steps once all ranks are known
    compute_ns: Integers  # disjoint intervals
    overlap_ns: tuple[int, int]  # communication, and the part of it that was hidden
    ranges: pl.DataFrame
    phases: pl.DataFrame
    gaps: Gaps


_Run = dict[int, list[_Cycle]]  # by rank
_SAME_HOST_SLACK_NS = 10**9  # ranks of one host share a clock, but start profiling a little apart
_BYTES_PER_MS, _INFLATION = (
    100_000,
    15,
)  # about how fast a trace is parsed, and how well it deflates
_ALONE = (
    "This is one rank's trace, and it doesn't say how many others there are. Without theirs, "
    "waiting for a straggler can't be told from transfer"
)
_SGLANG_RANK = re.compile(r"\bTP-(\d{1,7})\b(?!.*-PP-)")  # in a file's name, without a pipeline


def _read_cycle(options: tuple[bool, Tick | None], path: Path) -> _Cycle | str:
    """Reads one trace, or returns a text that says why it can't be used."""
    alone, tick = options
    try:
        trace = read_trace(path, tick or (lambda _: None))
        with naming(path):
            return _cycle_of(trace, alone=alone)
    except InputError as error:
        return str(error)


def read_traces(paths: Sequence[Path], request: Request) -> Tables:
    warnings = request.warnings
    sizes = [path.stat().st_size if path.exists() else 0 for path in paths]
    workers = request.workers or Threads()
    if isinstance(workers, Threads):
        text_bytes = sum(
            size * (_INFLATION if plain_name(path) != path.name else 1)
            for path, size in zip(paths, sizes, strict=True)
        )
        workers = workers.for_python(text_bytes / _BYTES_PER_MS * (len(paths) > 1))
    here = isinstance(workers, InTurn)
    cycles, shared = [], (len(paths) == 1, request.tick if here else None)
    results = workers.map(
        _read_cycle, shared, (path if here else path.absolute() for path in paths)
    )
    for path, size, result in zip(paths, sizes, results, strict=True):
        request.tick(0 if here else size)
        if isinstance(result, str):
            warnings.append(result.replace(str(path.absolute()), str(path), 1))
        else:
            cycles.append(result)
    if not cycles:
        raise nothing_usable(warnings)
    runs = _split_runs(cycles)
    began_ns = [min(own[0].first_ns for own in run.values()) for run in runs]
    run = dict(sorted(runs[choose_attempt(began_ns, request.attempt, warnings)].items()))
    cycles = [cycle for own in run.values() for cycle in own]
    _forget_lone_guesses(cycles)
    sizes = [event.group_size or 0 for cycle in cycles for event in cycle.events]
    world_size = max(cycle.world_size or 0 for cycle in cycles) or max(sizes, default=0)
    if not world_size and len(run) == 1 and cycles[0].events:
        warnings.insert(0, _ALONE)
    world_size = max(min(world_size, MAX_RANKS), max(run) + 1)
    step_kinds = _number_served_steps(run)
    placed = {rank: _placed(own) for rank, own in run.items()}
    guess_groups(placed, world_size)
    number_ops(placed)

    by_rank = {
        rank: [event for cycle in own for event in cycle.events] for rank, own in run.items()
    }
    launches, calls = common.frames_of(by_rank)
    # The first step's work can't be told from its wait for the kernels from before the profile.
    early = {rank: own[0].gaps.early for rank, own in run.items()}
    launches = launches.with_columns(
        pl.col("number") + pl.col("process").replace_strict(early, return_dtype=pl.Int64)
    )
    steps = [(cycle.rank, *step) for cycle in cycles for step in cycle.steps]
    compute = [np.insert(cycle.compute_ns, 0, cycle.rank, axis=1) for cycle in cycles]
    groups = [group for cycle in cycles for group in cycle.groups.values()]
    members = {group.id: group.members for group in groups if group.members}
    ranges = [pl.concat(cycle.ranges for cycle in own) for own in run.values()]
    return Tables(
        store=FrameStore(launches, list(by_rank)),
        calls=calls,
        processes=tuple(_process(own) for own in run.values()),
        world_size=world_size,
        members=_of_our_groups(calls, groups)
        | {id: common.runs_of(ranks) for id, ranks in members.items()},
        warnings=(
            *warnings,
            *describe_gaps([cycle.gaps for cycle in cycles], len(run)),
            *_about_times(run),
        ),
        steps=pl.DataFrame(steps, STEP_SCHEMA, orient="row"),
        steps_are_sampled=True,
        step_kinds=step_kinds,
        advice=Advice("profile with a schedule, and call the profiler's step()"),
        optimizer_steps=pl.concat(map(optimizer_rounds, ranges)),
        range_readers=[functools.partial(each.select, *RANGE_SCHEMA) for each in ranges],
        phase_readers=[
            functools.partial(pl.concat, [cycle.phases for cycle in own]) for own in run.values()
        ],
        compute=pl.DataFrame(np.concatenate(compute), COMPUTE_SCHEMA, orient="row"),
    )


def _cycle_of(trace: Trace, *, alone: bool) -> _Cycle:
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
    return _Cycle(
        rank=rank,
        world_size=trace.document.job.world_size,
        process=(trace.document.host_name, trace.pid),
        first_ns=trace.ns(min((span.start_us for span in spans), default=0)),
        last_ns=trace.ns(max((span.end_us for span in spans), default=0)),
        events=events.builders,
        groups=events.groups,
        steps=steps,
        passes=passes,
        compute_ns=compute.intervals_ns,
        overlap_ns=compute.overlap_ns() if trace.compute else (0, 0),
        gaps=Gaps.of(trace, events),
        ranges=ranges_of(trace, rank),
        phases=phases_of(trace, rank),
    )


def _steps_of(trace: Trace, events: list[EventBuilder]) -> list[tuple[int, int, int]]:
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


def _number_served_steps(run: _Run) -> dict[int, str]:
    """Gives the traces of an inference engine their steps, and returns the kind of each."""
    served = {rank: [cycle for cycle in own if cycle.passes] for rank, own in run.items()}
    if not any(served.values()):
        return {}
    numbered, kinds = number_passes(
        {rank: [cycle.passes for cycle in own] for rank, own in served.items()}
    )
    for rank, own in run.items():
        for cycle in own:
            cycle.steps = []  # a profiler's own numbers would clash with these
            for event in cycle.events:
                event.step = None
        for cycle, steps in zip(served[rank], numbered[rank], strict=True):
            cycle.steps = [(step.number, step.start_ns, step.end_ns) for step in steps]
            for event in cycle.events:
                event.step = step_at(steps, event.launch_ns)
    return kinds


def _split_runs(cycles: list[_Cycle]) -> list[_Run]:
    """Returns the runs, oldest first. A rank that has two processes shows a second run."""
    processes: dict[object, list[list[_Cycle]]] = defaultdict(list)
    distinct = {(c.rank, c.process, c.first_ns, c.last_ns): c for c in cycles}
    for cycle in sorted(distinct.values(), key=lambda cycle: cycle.first_ns):
        lifetimes = processes[cycle.rank, cycle.world_size, cycle.process]
        # In a container the next run gets the same pid, but counts its steps anew.
        if not lifetimes or (
            cycle.steps
            and lifetimes[-1][-1].steps
            and cycle.steps[0][0] <= lifetimes[-1][-1].steps[0][0]
        ):
            lifetimes.append([])
        lifetimes[-1].append(cycle)
    lifetimes = sorted(
        (own for each in processes.values() for own in each), key=lambda own: own[0].first_ns
    )
    repeats = len({(own[0].rank, own[0].world_size) for own in lifetimes}) < len(lifetimes)

    runs: list[_Run] = []
    for own in lifetimes:
        for run in reversed(runs):
            other = next(iter(run.values()))
            if other[0].world_size == own[0].world_size:
                together = not repeats or own[0].first_ns <= other[-1].last_ns + _slack_ns(
                    own, other
                )
                if together and own[0].rank not in run:
                    run[own[0].rank] = own
                    break
        else:
            runs.append({own[0].rank: own})
    return runs


def _slack_ns(one: list[_Cycle], other: list[_Cycle]) -> int:
    host = one[0].process[0]
    return _SAME_HOST_SLACK_NS if host and host == other[0].process[0] else CLOCK_SLACK_NS


def _forget_lone_guesses(cycles: list[_Cycle]) -> None:
    """A rank with one group knows where its ops ran. If its peers don't, they'd count twice."""
    on_host = [event for cycle in cycles for event in cycle.events if event.device == "cpu"]
    stock = [event for event in on_host if event.origin == "trace"]
    if any(event.group_id is None for event in stock):
        for event in stock:
            event.group_id = event.group = event.group_size = None


def _placed(own: list[_Cycle]) -> list[tuple[Period, EventBuilder]]:
    numbers = {number for cycle in own for number, _, _ in cycle.steps}
    return [
        ((index if event.step is None else event.step, bool(cycle.steps)), event)
        for index, cycle in enumerate(own)
        for event in cycle.events
        if event.step in numbers or not cycle.steps
    ]


def _of_our_groups(calls: pl.DataFrame, groups: list[Group]) -> dict[str, tuple[range, ...]]:
    """Our rows give no members, but their ids hold torch's name of the group."""
    by_name = {group.id: group.members for group in groups}
    ours = calls.filter(pl.col("origin") != "trace").select("group_id", "group_size").drop_nulls()
    return {
        group_id: common.runs_of(members)
        for group_id, size in ours.unique().rows()
        if (members := by_name.get("".join(group_id.split(":")[1:2]))) and len(members) == size
    }


def _process(own: list[_Cycle]) -> Process:
    """Each profiler has its own idea of the time, even on one host."""
    rank = own[0].rank
    whole_ns, hidden_ns = map(sum, zip(*(cycle.overlap_ns for cycle in own), strict=True))
    look_alikes = sum((cycle.gaps.look_alikes for cycle in own), Counter[str]())
    return Process(
        unseen=tuple(
            f"the kernel {name[: common.NAME_CHARACTERS]}"
            for name, _ in look_alikes.most_common(common.LISTED)
        ),
        rank=rank,
        host=own[0].process[0],
        clock=f"profiler {rank}",
        seen_ns=own[-1].last_ns,
        steps=sum(len(cycle.steps) for cycle in own),
        hidden_share=hidden_ns / whole_ns if whole_ns else None,
    )


def _about_times(run: _Run) -> Iterator[str]:
    first = next(iter(run.values()))
    if apart := [
        rank
        for rank, own in run.items()
        if max(own[0].first_ns - first[-1].last_ns, first[0].first_ns - own[-1].last_ns)
        > _slack_ns(own, first)
    ]:
        yield (
            f"By their clocks, {ranks_text(apart)} and rank {first[0].rank} were not profiled at "
            "the same time: the traces may be of different runs"
        )
