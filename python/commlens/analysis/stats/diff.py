"""What changed from one run to another."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from commlens.analysis.stats.breakdown import Steps
from commlens.analysis.stats.ops import OpKey, OpRow
from commlens.analysis.stats.report import Report
from commlens.analysis.whatif.findings import Slowdown
from commlens.display import Displayed
from commlens.errors import InputError

SCHEMA = 1
_ALIKE_PERCENT = 5  # a last, short batch or a step of warm-up changes a run's totals by less


@dataclass(frozen=True)
class Change:
    """One figure in two runs."""

    before: float | None
    after: float | None
    percent: float | None

    @classmethod
    def between(cls, before: float | None, after: float | None) -> "Change":
        return cls(
            before, after, 100 * (after / before - 1) if before and after is not None else None
        )


@dataclass(frozen=True)
class OpChange(OpKey):
    """How one row of ops differs between two runs."""

    count: Change  # per step, if both runs have steps; likewise the next
    total_duration_s: Change
    wait_s: Change
    transfer_s: Change
    busbw_bytes_per_s: Change  # the median
    exposed_s: Change | None = None  # the part of `total_duration_s` with no work beside it


@dataclass(frozen=True)
class OpTotalChange:
    """How all sizes of an op on a group differ together, per step if both runs have steps."""

    op: str
    group: str | None
    count: Change
    bytes: Change
    total_duration_s: Change
    exposed_s: Change | None = None


@dataclass(frozen=True)
class PartChange:
    """How one part of a step's budget differs between two runs."""

    part: str
    group: str | None  # or the dimension, where a job has many groups without a name
    time_s: Change


@dataclass(frozen=True, repr=False)
class Diff(Displayed):
    """What `commlens diff` says. docs/reference/commands.md describes it."""

    schema: int
    measure: str  # "step", or without steps "communication": the time of all ops, per rank
    time_s: Change
    threshold_percent: float | None
    regressed: bool
    ops: tuple[OpChange, ...]  # the largest change of time first
    stragglers_before: tuple[int, ...]
    stragglers_after: tuple[int, ...]
    warnings: tuple[str, ...]
    # These five are null unless both runs have steps.
    median_s: Change | None = None
    between_s: Change | None = None  # the part of `time_s` that lies between steps
    total_s: Change | None = None  # the step, times how many there are
    microbatches: Change | None = None  # in a step
    microbatch_s: Change | None = None
    step_changed: bool = False  # it holds another number of microbatches, or other ops
    threshold_on: str = "time_s"  # or "microbatch_s"
    op_totals: tuple[OpTotalChange, ...] = ()
    slowdowns_came: tuple[Slowdown, ...] = ()  # B's
    slowdowns_went: tuple[Slowdown, ...] = ()  # A's
    hidden_share: Change | None = None
    exposed_s: Change | None = None  # these two per rank and step
    overlapped_s: Change | None = None
    budget: tuple[PartChange, ...] = ()  # the largest change first; empty unless both runs have one

    def to_dict(self) -> dict[str, Any]:
        """What `commlens diff --json` prints."""
        result: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return result


_NOTHING = Change(None, None, None)
_Key = tuple[str, str, str | None, int | None, str | None, int | None]


class _Figures(NamedTuple):
    """Of a row of ops, as `OpChange` has them."""

    ops: float = 0
    total_duration_s: float | None = 0
    wait_s: float | None = None
    transfer_s: float | None = None
    busbw_bytes_per_s: float | None = None
    exposed_s: float | None = 0


def compare(before: Report, after: Report, threshold_percent: float | None = None) -> Diff:
    """Raises `InputError` if a threshold is given and there is no time to hold against it."""
    runs = (before, after)
    steps = [run.steps for run in runs if run.steps and run.steps.mean_s]
    if per_step := len(steps) == len(runs):
        time_s = Change.between(*(each.mean_s for each in steps))
    else:
        totals_s = (sum(row.total_duration_s or 0 for row in run.ops) for run in runs)
        time_s = Change.between(*(total_s or None for total_s in totals_s))
    if threshold_percent is not None and time_s.percent is None:
        raise InputError("a threshold needs both runs to have steps or timed ops")

    ops = _op_changes([_figures(run, per_step=per_step) for run in runs])
    diff = Diff(
        schema=SCHEMA,
        measure="step" if per_step else "communication",
        time_s=time_s,
        threshold_percent=threshold_percent,
        regressed=False,
        ops=ops,
        stragglers_before=tuple(straggler.rank for straggler in before.stragglers),
        stragglers_after=tuple(straggler.rank for straggler in after.stragglers),
        warnings=tuple(_warnings(before, after)),
        op_totals=_op_totals(ops),
        slowdowns_came=_only_in(after, before),
        slowdowns_went=_only_in(before, after),
        budget=_part_changes(runs) if before.budget and after.budget else (),
        hidden_share=Change.between(before.hidden_share, after.hidden_share),
    )
    diff = _with_steps(diff, *steps) if per_step else diff
    percent = getattr(diff, diff.threshold_on).percent or 0
    return dataclasses.replace(
        diff, regressed=threshold_percent is not None and percent > threshold_percent
    )


def _with_steps(diff: Diff, *steps: Steps) -> Diff:
    """Runs through the same microbatches in other steps are compared by the microbatch."""
    microbatches = Change.between(*(each.microbatches for each in steps))
    in_all = Change.between(*(each.count * (each.microbatches or 0) for each in steps))
    same_batches = bool(microbatches.percent) and abs(in_all.percent or 0) <= _ALIKE_PERCENT
    moved = Change.between(
        sum(each.bytes.before or 0 for each in diff.op_totals),
        sum(each.bytes.after or 0 for each in diff.op_totals),
    )
    return dataclasses.replace(
        diff,
        median_s=Change.between(*(each.median_s for each in steps)),
        between_s=Change.between(*(each.between_s for each in steps)),
        total_s=Change.between(*(each.count * (each.mean_s or 0) for each in steps)),
        exposed_s=Change.between(*(each.exposed_s for each in steps)),
        overlapped_s=Change.between(*(each.overlapped_s for each in steps)),
        microbatches=microbatches,
        microbatch_s=Change.between(
            *(each.microbatches and (each.mean_s or 0) / each.microbatches for each in steps)
        ),
        step_changed=bool(microbatches.percent) or abs(moved.percent or 0) > _ALIKE_PERCENT,
        threshold_on="microbatch_s" if same_batches else "time_s",
    )


def _part_changes(runs: Sequence[Report]) -> tuple[PartChange, ...]:
    times_s: dict[tuple[str, str | None], list[float]] = {}
    for index, run in enumerate(runs):
        for each in run.budget:
            times_s.setdefault((each.part, each.dimension), [0, 0])[index] += each.time_s
    ordered = sorted(times_s.items(), key=lambda each: -abs(each[1][1] - each[1][0]))
    return tuple(PartChange(*key, Change.between(*pair)) for key, pair in ordered)


def _only_in(run: Report, other: Report) -> tuple[Slowdown, ...]:
    """Nothing is said to have come or gone where the other run could not be judged."""

    def key(slowdown: Slowdown) -> object:
        op = slowdown.kind == "communication" and slowdown.op
        return slowdown.kind, slowdown.title, slowdown.ranks, op

    theirs = set(map(key, other.slowdowns))
    return tuple(each for each in run.slowdowns if key(each) not in theirs and other.judged_steps)


def _warnings(before: Report, after: Report) -> Iterator[str]:
    for name, run in (("A", before), ("B", after)):
        yield from (f"{name}: {text}" for text in run.warnings)
        if run.steps is None and run.ops:
            yield f"{name} has no steps, so only the time of the ops is compared"
        elif run.steps and run.steps.source == "inferred":
            unsure = "" if run.steps.sure else ", and other steps would fit those too"
            yield f"{name}'s steps are only inferred from its ops{unsure}"
    if before.world_size != after.world_size:
        yield f"A has {before.world_size:,} ranks and B has {after.world_size:,}"
    if before.steps and after.steps and before.steps.source != after.steps.source:
        yield f"A's steps are {before.steps.source} and B's are {after.steps.source}"


def _figures(run: Report, *, per_step: bool) -> dict[_Key, _Figures]:
    """Per step, the ops of start-up and warm-up are left out."""

    def of(row: OpRow) -> _Figures:
        count, total_s, exposed_s = float(row.count), row.total_duration_s, row.exposed_s
        if per_step:
            steps = max(run.steady_steps, 1)
            count = row.steady_count / steps
            total_s, exposed_s = (
                each and each / steps for each in (row.steady_duration_s, row.steady_exposed_s)
            )
        busbw = row.busbw_bytes_per_s.p50 if row.busbw_bytes_per_s else None
        return _Figures(count, total_s, row.wait_s, row.transfer_s, busbw, exposed_s)

    rows = (row for row in run.ops if row.steady_count or not per_step)
    return {(r.op, r.backend, r.group, r.group_size, r.dtype, r.bytes): of(r) for r in rows}


def _op_changes(tables: Sequence[dict[_Key, _Figures]]) -> tuple[OpChange, ...]:
    ops = [
        OpChange(*key, *map(Change.between, *(table.get(key, _Figures()) for table in tables)))
        for key in tables[0] | tables[1]
    ]
    return tuple(sorted(ops, key=_time_changed, reverse=True))


def _op_totals(ops: Sequence[OpChange]) -> tuple[OpTotalChange, ...]:
    alike: dict[tuple[str, str | None], list[OpChange]] = {}
    for row in ops:
        alike.setdefault((row.op, row.group), []).append(row)

    def total(changes: Sequence[Change], weights: Sequence[float]) -> Change:
        pairs = list(zip(changes, weights, strict=True))
        return Change.between(
            sum((change.before or 0) * weight for change, weight in pairs),
            sum((change.after or 0) * weight for change, weight in pairs),
        )

    totals = [
        OpTotalChange(
            *key,
            count=total([row.count for row in rows], [1] * len(rows)),
            bytes=total([row.count for row in rows], [row.bytes or 0 for row in rows]),
            total_duration_s=total([row.total_duration_s for row in rows], [1] * len(rows)),
            exposed_s=total([row.exposed_s or _NOTHING for row in rows], [1] * len(rows)),
        )
        for key, rows in alike.items()
    ]
    return tuple(sorted(totals, key=_time_changed, reverse=True))


def _time_changed(row: OpChange | OpTotalChange) -> float:
    return abs((row.total_duration_s.after or 0) - (row.total_duration_s.before or 0))
