"""Turns torch.profiler traces into the tables of one attempt."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from commlens.errors import nothing_usable
from commlens.readers import common
from commlens.readers.attempts import CLOCK_SLACK_NS, choose_attempt
from commlens.readers.files import plain_name
from commlens.readers.protocol import Request
from commlens.readers.spool import Spool, Spooled, SpooledStore
from commlens.readers.traces.cycle import Bulk, Cycle, is_stock_host_op, read_cycle, unpack_events
from commlens.readers.traces.events import Group, TraceEvent
from commlens.readers.traces.gaps import GapCounts
from commlens.readers.traces.order import CountedOps, GuessedGroups
from commlens.readers.traces.phases import phases_frame
from commlens.readers.traces.ranges import optimizer_rounds, ranges_frame
from commlens.readers.traces.serving import Step, number_passes, step_at
from commlens.record.column import Integers
from commlens.record.fields import MAX_RANKS
from commlens.tables.job import Advice, Tables
from commlens.tables.process import Process
from commlens.tables.schemas import RANGE_SCHEMA, STEP_SCHEMA
from commlens.wording import ranks_text
from commlens.workers import InTurn, Threads

_Run = dict[int, list[Cycle]]  # by rank
_SAME_HOST_SLACK_NS = 10**9  # ranks of one host share a clock, but start profiling a little apart
_BYTES_PER_MS = 150_000  # about how fast a trace is read
_INFLATION = 15  # and how well it deflates
_ALONE = (
    "This is one rank's trace, and it doesn't say how many others there are. Without theirs, "
    "waiting for a straggler can't be told from transfer"
)


class _RunEvents:
    """Unpacks a rank's events a few at a time, with what only all traces together tell."""

    def __init__(self, run: _Run, packed: dict[Cycle, list[Spooled]]) -> None:
        self._run, self._packed = run, packed
        # A rank with one group knows where its ops ran. If its peers don't, they'd count twice.
        self._forgets_host_groups = any(
            cycle.has_groupless_host_ops for own in run.values() for cycle in own
        )
        self._served, self.step_kinds = _number_served_steps(run)

    def of_rank(self, rank: int) -> Iterator[TraceEvent]:
        for _, events in self.by_cycle(rank):
            yield from events

    def by_cycle(self, rank: int) -> Iterator[tuple[Cycle, Iterator[TraceEvent]]]:
        own = self._run[rank]
        steps = {number for cycle in own for number, _, _ in cycle.steps}
        return ((cycle, self._of_cycle(cycle, index, steps)) for index, cycle in enumerate(own))

    def _of_cycle(self, cycle: Cycle, index: int, steps: set[int]) -> Iterator[TraceEvent]:
        served = self._served.get(cycle)
        for packed in self._packed[cycle]:
            for event in unpack_events(packed.read()):
                if self._forgets_host_groups and is_stock_host_op(event):
                    event.group_id = event.group = event.group_size = None
                if self._served:
                    event.step = step_at(served, event.launch_ns) if served else None
                is_placed = event.step in steps or not cycle.steps
                period = index if event.step is None else event.step, bool(cycle.steps)
                event.period = period if is_placed else None
                yield event


def read_traces(paths: Sequence[Path], request: Request) -> Tables:
    """Memory grows with the largest trace, since each one's events then go to a spool."""
    warnings, packed, compute = request.warnings, {}, {}
    event_spool, compute_spool = Spool(), Spool()
    for cycle, bulk in _read_cycles(paths, request):
        packed[cycle] = list(map(event_spool.add, bulk.events))
        compute[cycle] = compute_spool.add(bulk.compute_ns)
    if not packed:
        raise nothing_usable(warnings)
    runs = _split_runs(list(packed))
    began_ns = [min(own[0].first_ns for own in run.values()) for run in runs]
    run = dict(sorted(runs[choose_attempt(began_ns, request.attempt, warnings)].items()))
    cycles = [cycle for own in run.values() for cycle in own]
    events = _RunEvents(run, packed)
    world_size = max(cycle.world_size or 0 for cycle in cycles) or max(
        (event.group_size or 0 for rank in run for event in events.of_rank(rank)), default=0
    )
    if not world_size and len(run) == 1 and packed[cycles[0]]:
        warnings.insert(0, _ALONE)
    world_size = max(min(world_size, MAX_RANKS), max(run) + 1)
    store, gaps = _store_of(run, events, world_size)

    calls = store.calls
    steps = [(cycle.rank, *step) for cycle in cycles for step in cycle.steps]
    groups = [group for cycle in cycles for group in cycle.groups.values()]
    members = {group.id: group.members for group in groups if group.members}
    ranges = [pl.concat(ranges_frame(cycle.ranges) for cycle in own) for own in run.values()]
    has_compute = any(compute[cycle].size for cycle in cycles)
    return Tables(
        store=store,
        calls=calls,
        processes=tuple(_process(own) for own in run.values()),
        world_size=world_size,
        members=_of_our_groups(calls, groups)
        | {id: common.runs_of(ranks) for id, ranks in members.items()},
        warnings=(
            *warnings,
            *gaps.describe([cycle.gaps for cycle in cycles], len(run)),
            *_about_times(run),
        ),
        steps=pl.DataFrame(steps, STEP_SCHEMA, orient="row"),
        steps_are_sampled=True,
        step_kinds=events.step_kinds,
        advice=Advice("profile with a schedule, and call the profiler's step()"),
        optimizer_steps=pl.concat(map(optimizer_rounds, ranges)),
        range_readers=[functools.partial(each.select, *RANGE_SCHEMA) for each in ranges],
        phase_readers=[
            functools.partial(phases_frame, [cycle.phases for cycle in own]) for own in run.values()
        ],
        compute_readers=[
            functools.partial(_intervals_ns, [compute[cycle] for cycle in own])
            for own in run.values()
            if has_compute
        ],
    )


def _read_cycles(paths: Sequence[Path], request: Request) -> Iterator[tuple[Cycle, Bulk]]:
    sizes = [path.stat().st_size if path.exists() else 0 for path in paths]
    workers = request.workers or Threads()
    if isinstance(workers, Threads):
        text_bytes = sum(
            size * (_INFLATION if plain_name(path) != path.name else 1)
            for path, size in zip(paths, sizes, strict=True)
        )
        work_ms = text_bytes / _BYTES_PER_MS * (len(paths) > 1)
        workers = workers.for_python(work_ms)
    here = isinstance(workers, InTurn)
    shared = len(paths) == 1, request.tick if here else None
    results = workers.map(read_cycle, shared, (path if here else path.absolute() for path in paths))
    for path, size, result in zip(paths, sizes, results, strict=True):
        request.tick(0 if here else size)
        if isinstance(result, str):
            request.warnings.append(result.replace(str(path.absolute()), str(path), 1))
        else:
            yield result


def _store_of(run: _Run, events: _RunEvents, world_size: int) -> tuple[SpooledStore, GapCounts]:
    groups = GuessedGroups(events.of_rank, list(run), world_size)
    numbers = CountedOps(lambda rank: groups.apply(rank, events.of_rank(rank)), list(run))
    gaps = GapCounts()

    def finished(rank: int) -> Iterator[TraceEvent]:
        counted = Counter[object]()
        for cycle, own in events.by_cycle(rank):
            yield from gaps.count(cycle.gaps, numbers.apply(groups.apply(rank, own), counted))

    # The first step's work can't be told from its wait for the kernels from before the profile.
    first_numbers = [own[0].gaps.early for own in run.values()]
    return SpooledStore(first_numbers, list(map(finished, run))), gaps


def _intervals_ns(parts: Iterable[Spooled]) -> Integers:
    data = b"".join(part.read() for part in parts)
    intervals_ns = np.frombuffer(data, np.int64).reshape(-1, 2)
    return intervals_ns[intervals_ns[:, 0].argsort()]


def _number_served_steps(run: _Run) -> tuple[dict[Cycle, list[Step]], dict[int, str]]:
    """Gives the traces of an inference engine their steps. Returns those, and the kind of each."""
    served = {rank: [cycle for cycle in own if cycle.passes] for rank, own in run.items()}
    if not any(served.values()):
        return {}, {}
    numbered, kinds = number_passes(
        {rank: [cycle.passes for cycle in own] for rank, own in served.items()}
    )
    steps = {
        cycle: own for rank in run for cycle, own in zip(served[rank], numbered[rank], strict=True)
    }
    for cycle in itertools.chain(*run.values()):  # a profiler's own numbers would clash with these
        cycle.steps = [(each.number, each.start_ns, each.end_ns) for each in steps.get(cycle, ())]
    return steps, kinds


def _split_runs(cycles: list[Cycle]) -> list[_Run]:
    """Returns the runs, oldest first. A rank that has two processes shows a second run."""
    processes: dict[object, list[list[Cycle]]] = defaultdict(list)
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


def _slack_ns(one: list[Cycle], other: list[Cycle]) -> int:
    host = one[0].process[0]
    return _SAME_HOST_SLACK_NS if host and host == other[0].process[0] else CLOCK_SLACK_NS


def _of_our_groups(calls: pl.DataFrame, groups: list[Group]) -> dict[str, tuple[range, ...]]:
    """Our rows give no members, but their ids hold torch's name of the group."""
    by_name = {group.id: group.members for group in groups}
    ours = calls.filter(pl.col("origin") != "trace").select("group_id", "group_size").drop_nulls()
    return {
        group_id: common.runs_of(members)
        for group_id, size in ours.unique().rows()
        if (members := by_name.get("".join(group_id.split(":")[1:2]))) and len(members) == size
    }


def _process(own: list[Cycle]) -> Process:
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
