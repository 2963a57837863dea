"""Makes each rank's script from a run, or says why the run can't be replayed."""

import heapq
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import polars as pl

from commlens.analysis.event_table import EventTables, event_table, in_one_window
from commlens.analysis.pipeline import Pipeline
from commlens.analysis.windows.digest import WHOLE_EVENTS
from commlens.errors import InputError
from commlens.tables.groups import DEFAULT, WORLD
from commlens.tables.job import Tables
from commlens.tables.ops import IS_MESSAGE, OPS
from commlens.tables.process import ProcessState
from commlens.tables.store import frame_of_launches
from commlens.wording import plural, ranks_text, runs_text
from commlens.workloads.calls import call_of
from commlens.workloads.script import Action, Call, Replayed, ReplayTimes, Script

MAX_EVENTS = 5_000_000  # each becomes a Python object in a script, so this bounds the memory
_DETAILS = ["input_shapes", "output_shapes", "input_splits", "output_splits", "reduce_op", "tag"]


@dataclass(frozen=True)
class Plan:
    """What every rank is to do in a replay, and the figures of the run that it is compared with."""

    backend: str
    scripts: list[Script]  # by rank
    operations: int
    steps: int
    recorded_iteration_s: float | None
    warnings: tuple[str, ...]

    def result(self, replays: list[list[ReplayTimes]], *, kept_gaps: bool) -> Replayed:
        """`replays` are by rank and replay. As in the report, the first step has no time."""
        replay_s = [max(times.total_s for times in each) for each in zip(*replays, strict=True)]
        ends_s = [times.step_ends_s[: self.steps] for own in replays for times in own]
        steps_s = [(ends[-1] - ends[0]) / (len(ends) - 1) for ends in ends_s if len(ends) > 1]
        rates = [
            script.bus_bytes / busy_s
            for script, own in zip(self.scripts, replays, strict=True)
            if script.bus_bytes
            and (busy_s := fmean(times.total_s - times.gaps_s for times in own)) > 0
        ]
        return Replayed(
            schema=1,
            backend=self.backend,
            world_size=len(replays),
            operations=self.operations,
            steps=self.steps,
            kept_gaps=kept_gaps,
            replay_s=tuple(replay_s),
            iteration_s=fmean(steps_s or replay_s),
            recorded_iteration_s=self.recorded_iteration_s,
            busbw_bytes_per_s=fmean(rates) if rates else None,
            warnings=self.warnings,
        )


def make_plan(tables: Tables, backend: str | None, steps: range | None, *, reuse: bool) -> Plan:
    if gaps := tables.absent_ranks:
        raise InputError(f"there is no usable record of {runs_text('rank', gaps)}")
    warnings, count = list(tables.warnings), tables.event_count
    if steps is None or count <= WHOLE_EVENTS:
        _refuse_size(count)
        analysis = in_one_window(tables)
        events = event_table(analysis, analysis.timeline())
    else:
        analysis = EventTables(tables).analysis
        _refuse_size(count * min(len(steps), analysis.steps.count) // max(analysis.steps.count, 1))
        timeline = analysis.only_steps(steps)
        events = event_table(analysis, timeline)
        if timeline.ops.events.ok.all():  # then the rest of the run has no bearing on them
            launches = frame_of_launches(timeline.ops.events.launches)
            running = tuple(replace(each, state=ProcessState.SAVED) for each in tables.processes)
            tables = replace(tables.with_events(launches), processes=running)
    if steps is not None:
        events = events.filter(pl.col("step").is_between(steps.start, steps.stop - 1))
    _refuse_faults(tables, events)
    events = _whole_ops(events, warnings)
    backend = backend or str(events["backend"].mode().min())

    groups, calls = _calls(tables, events, backend)
    by_rank = events.partition_by("rank", as_dict=True)
    actions = [
        _actions(by_rank.get((rank,), events.clear()), calls) for rank in range(tables.world_size)
    ]
    if (events["backend"] != backend).any():
        _refuse_deadlock(events, actions, backend)
    tensor_bytes = max(_most_held(each, reuse=reuse) for each in actions)
    moved = dict(events.group_by("rank").agg(pl.col("moved").sum()).rows())
    replayed = events["step"].drop_nulls().unique()
    recorded_s = None
    if analysis.steps.found:
        durations = analysis.steps.durations.filter(pl.col("step").is_in(replayed.implode()))
        recorded_s = durations.select(pl.col("step_s").mean()).item()
        replayed = replayed.filter(replayed <= (durations["step"].max() or 0))
    return Plan(
        backend=backend,
        scripts=[
            Script(groups, each, moved.get(rank, 0), tensor_bytes)
            for rank, each in enumerate(actions)
        ],
        operations=events.select("operation", pl.when(IS_MESSAGE).then("op")).n_unique(),
        steps=len(replayed),
        recorded_iteration_s=recorded_s,
        warnings=tuple(warnings),
    )


def _refuse_size(events: int) -> None:
    if events > MAX_EVENTS:
        raise InputError(f"it has more than the limit of {MAX_EVENTS:,} events; choose --steps")


def _refuse_faults(tables: Tables, events: pl.DataFrame) -> None:
    blocked = pl.col("blocked_start").is_not_null() | ~IS_MESSAGE
    unfinished = events.filter(pl.col("status") != "ok", blocked)
    for finding in Pipeline(tables).check().findings:
        about = events.filter(
            pl.col("group") == pl.lit(finding.group), pl.col("seq") >= (finding.seq or 0)
        )
        if finding.kind != "dead" and (
            len(unfinished) or (finding.kind in ("mismatch", "unmatched") and len(about))
        ):
            raise InputError(f"it would go wrong as the job did. {finding.message}")
    if len(unfinished):
        first = unfinished.sort("step").row(0, named=True)
        hint = f"; --steps 0-{first['step'] - 1} leaves that out" if first["step"] else ""
        raise InputError(
            f"it could hang, as {first['op']} on rank {first['rank']} never finished{hint}"
        )


def _whole_ops(events: pl.DataFrame, warnings: list[str]) -> pl.DataFrame:
    """Records that wrapped, and profiles, begin and end at different ops."""
    if events.is_empty():
        raise InputError("it has no communication to replay")
    unknown = events.filter(
        ~pl.col("op").is_in(list(OPS)) | pl.col("bytes").is_null() | pl.col("group_size").is_null()
    )
    if len(unknown):
        raise InputError(
            f"the op, size or group of {plural(len(unknown), 'event')} is unknown; record the "
            "job, or profile it with commlens.profile"
        )
    if (events["rank"] != events["process"]).any():
        raise InputError("its processes changed ranks in a later world")
    needed = pl.when(IS_MESSAGE).then(2).otherwise("group_size")
    whole = events.filter(pl.col("operation").is_not_null(), pl.len().over("operation") == needed)
    if whole.is_empty():
        raise InputError("none of its ops can be matched across ranks")
    if left_out := len(events) - len(whole):
        warnings.append(
            f"{plural(left_out, 'event')} are left out, as their peer ranks' are not recorded"
        )
    return whole


def _calls(
    tables: Tables, events: pl.DataFrame, backend: str
) -> tuple[list[tuple[str, list[int] | None]], dict[tuple[int, int, int | None], Call]]:
    """The groups, and a call for each `call`, `operation_bytes` and `peer`."""
    found = events.group_by("group_id", maintain_order=True).agg(
        pl.col("group", "group_size").first(), ranks=pl.col("rank").unique().sort()
    )
    groups: list[tuple[str, list[int] | None]] = []
    members_of, index_of = {}, {}
    for group_id, label, size, seen in found.sort("group_id").rows():
        members = (
            list(itertools.islice(itertools.chain(*tables.members.get(group_id, ())), size)) or seen
        )
        default = label in (DEFAULT, WORLD) and size == tables.world_size
        if not all(0 <= rank < tables.world_size for rank in members):
            raise InputError(f"its group {label} has ranks outside the world")
        members_of[group_id], index_of[group_id] = (
            list(range(size)) if default else members,
            len(groups),
        )
        groups.append(
            (
                label,
                None
                if default and all(each for _, each in groups)
                else sorted(members_of[group_id]),
            )
        )
    distinct = events.unique(["call", "operation_bytes", "peer"])
    distinct = distinct.hstack(tables.calls.select(_DETAILS)[distinct["call"]])
    return groups, {
        (each["call"], each["operation_bytes"], each["peer"]): call_of(
            each, index_of[each["group_id"]], members_of[each["group_id"]], backend
        )
        for each in distinct.iter_rows(named=True)
    }


def _actions(events: pl.DataFrame, calls: dict[Any, Call]) -> list[Action]:
    """A wait stands where it was seen or, if it was not, just after the op had ended."""
    actions: list[Action] = []
    waits: list[tuple[float, int, float]] = []  # from when, for which event, and until when
    free_s, step = None, None

    def add(
        kind: str, from_s: float, until_s: float, number: int = 0, call: Call | None = None
    ) -> None:
        nonlocal free_s
        actions.append(Action(kind, 0 if free_s is None else max(from_s - free_s, 0), number, call))
        free_s = until_s if free_s is None else max(free_s, until_s)

    def wait_until(time_s: float) -> None:
        while waits and waits[0][0] <= time_s:
            from_s, number, until_s = heapq.heappop(waits)
            add("wait", from_s, until_s, number)

    names = [
        "number",
        "call",
        "operation_bytes",
        "peer",
        "async_op",
        "step",
        "begin",
        "end",
        "held_from",
        "held_to",
    ]
    unended = []
    for number, *key, async_op, own_step, begin, end, held_from, held_to in events.select(
        names
    ).iter_rows():
        wait_until(begin)
        if step is not None and own_step != step:
            actions.append(Action("step", 0))
        step, call = own_step, calls[tuple(key)]
        if async_op is False or (end is None and call.op not in ("send", "recv")):
            add("run", begin, begin if end is None else end, number, call)
            continue
        add("launch", begin, begin, number, call)
        if held_from is not None and held_to is not None:
            heapq.heappush(waits, (held_from, number, held_to))
        elif end is not None:
            heapq.heappush(waits, (end, number, end))
        else:
            unended.append(Action("wait", 0, number))
    wait_until(float("inf"))
    return [*actions, *unended, *[Action("step", 0)] * (step is not None)]


def _refuse_deadlock(events: pl.DataFrame, actions: list[list[Action]], backend: str) -> None:
    """One backend may let a send return early that another holds until its recv is posted."""
    operation_of = {
        (rank, number): op
        for rank, number, op in events.select("rank", "number", "operation").rows()
    }
    awaited = Counter(operation_of.values())
    waiting: dict[int, list[int]] = defaultdict(list)
    positions, ready = [0] * len(actions), list(range(len(actions)))
    while ready:
        rank = ready.pop()
        while positions[rank] < len(actions[rank]):
            action = actions[rank][positions[rank]]
            positions[rank] += 1
            if action.kind == "step":
                continue
            operation = operation_of[rank, action.number]
            awaited[operation] -= action.kind != "wait"
            if not awaited[operation]:
                ready += waiting.pop(operation, ())
            elif action.kind != "launch":
                waiting[operation].append(rank)
                break
    if stuck := sorted(itertools.chain(*waiting.values())):
        raise InputError(
            f"on {backend} it could deadlock: {ranks_text(stuck)} would wait for each other"
        )


def _most_held(actions: list[Action], *, reuse: bool) -> int:
    held: Counter[int] = Counter()
    most: Counter[int] = Counter()
    buffers: dict[int, list[int]] = {}
    now_bytes = most_bytes = 0
    for action in actions:
        if action.call:
            buffers[action.number] = action.call.buffers_bytes
            held.update(buffers[action.number])
            for buffer_bytes in buffers[action.number]:
                most[buffer_bytes] = max(most[buffer_bytes], held[buffer_bytes])
            most_bytes = max(most_bytes, now_bytes := now_bytes + sum(buffers[action.number]))
        if action.kind in ("run", "wait"):
            held.subtract(buffers[action.number])
            now_bytes -= sum(buffers.pop(action.number))
    return (
        sum(buffer_bytes * count for buffer_bytes, count in most.items()) if reuse else most_bytes
    )
