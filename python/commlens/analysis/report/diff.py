"""What changed from one run to another."""

from dataclasses import dataclass
from typing import Any

import msgspec

from commlens.analysis.report.building import Report
from commlens.analysis.report.ops import OpKey, OpRow
from commlens.errors import InputError

SCHEMA = 1


@dataclass(frozen=True)
class Change:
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
    count: Change  # per step, if both runs have steps; likewise the next
    total_duration_s: Change
    wait_s: Change
    transfer_s: Change
    busbw_bytes_per_s: Change  # the median


@dataclass(frozen=True)
class Diff:
    schema: int
    measure: str  # "step", or without steps "communication": the time of all ops, per rank
    time_s: Change
    threshold_percent: float | None
    regressed: bool
    ops: tuple[OpChange, ...]  # the largest change of time first
    stragglers_before: tuple[int, ...]
    stragglers_after: tuple[int, ...]
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """What `commlens diff --json` prints."""
        result: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return result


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

    scales = [1 / each.count for each in steps] if per_step else [1.0, 1.0]
    tables = [{_key(row): row for row in run.ops} for run in runs]
    ops = [
        _op_change(key, [table.get(key) for table in tables], scales)
        for key in tables[0] | tables[1]
    ]
    ops.sort(
        key=lambda op: -abs((op.total_duration_s.after or 0) - (op.total_duration_s.before or 0))
    )

    warnings = [
        f"{name}: {text}" for name, run in zip("AB", runs, strict=True) for text in run.warnings
    ]
    if before.world_size != after.world_size:
        warnings.append(f"A has {before.world_size:,} ranks and B has {after.world_size:,}")
    if per_step and steps[0].source != steps[1].source:
        warnings.append(f"A's steps are {steps[0].source} and B's are {steps[1].source}")
    return Diff(
        schema=SCHEMA,
        measure="step" if per_step else "communication",
        time_s=time_s,
        threshold_percent=threshold_percent,
        regressed=threshold_percent is not None and (time_s.percent or 0) > threshold_percent,
        ops=tuple(ops),
        stragglers_before=tuple(straggler.rank for straggler in before.stragglers),
        stragglers_after=tuple(straggler.rank for straggler in after.stragglers),
        warnings=tuple(warnings),
    )


_Key = tuple[str, str, str | None, int | None, str | None, int | None]


def _key(row: OpRow) -> _Key:
    return row.op, row.backend, row.group, row.group_size, row.dtype, row.bytes


def _op_change(key: _Key, rows: list[OpRow | None], scales: list[float]) -> OpChange:
    def figures(row: OpRow | None, scale: float) -> list[float | None]:
        if row is None:
            return [0, 0, None, None, None]
        total_s = row.total_duration_s and row.total_duration_s * scale
        busbw = row.busbw_bytes_per_s.p50 if row.busbw_bytes_per_s else None
        return [row.count * scale, total_s, row.wait_s, row.transfer_s, busbw]

    return OpChange(*key, *map(Change.between, *map(figures, rows, scales)))
