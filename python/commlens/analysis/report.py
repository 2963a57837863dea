"""What ran, how fast, and who made the others wait."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import msgspec

from commlens.analysis.baseline import Bench
from commlens.analysis.breakdown import Share, Steps, break_down, summarise_steps
from commlens.analysis.caveats import find_caveats
from commlens.analysis.clocks import Clock
from commlens.analysis.ops import OpRow, shared_busbw, summarise_ops
from commlens.analysis.overlap import hidden_share
from commlens.analysis.slow_groups import SlowGroup, find_slow_groups
from commlens.analysis.stragglers import SlowStep, Straggler, Verdict, find_stragglers
from commlens.analysis.timeline import Timeline, build_timeline
from commlens.analysis.traffic import Flow, Imbalance, find_imbalances, find_traffic
from commlens.tables import Tables

SCHEMA = 1
SCREEN_ROWS = 12
_SCREEN_SIZES = 6


@dataclass(frozen=True)
class Report:
    """docs/report.md says what each field means."""

    schema: int
    world_size: int
    ranks: tuple[int, ...]
    events: int
    dropped: int
    steps: Steps | None
    ops: tuple[OpRow, ...]
    shared_busbw_bytes_per_s: float | None
    hidden_share: float | None
    stragglers: tuple[Straggler, ...]
    slow_steps: tuple[SlowStep, ...]
    judged_steps: int
    slow_groups: tuple[SlowGroup, ...]
    imbalances: tuple[Imbalance, ...]
    traffic: tuple[Flow, ...]
    clocks: tuple[Clock, ...]
    by: str
    breakdown: tuple[Share, ...]
    unused: dict[str, int]
    warnings: tuple[str, ...]
    folded_ops: tuple[OpRow, ...] = field(repr=False)  # with sizes merged to fit a screen
    has_baseline: bool = field(default=False, repr=False)

    def against(self, bench: Bench) -> "Report":
        """Gives each op as a share of what the cluster reached."""

        def compared(row: OpRow) -> OpRow:
            alike = row.backend == bench.backend and row.bytes and row.bytes == row.min_bytes
            reached = bench.busbw_at(row.op, row.bytes or 0) if alike else None
            share = (
                row.busbw_bytes_per_s.p50 / reached if reached and row.busbw_bytes_per_s else None
            )
            return dataclasses.replace(row, baseline_share=share)

        ops, warnings = tuple(map(compared, self.ops)), []
        if all(row.baseline_share is None for row in ops):
            warnings.append(
                f"The baseline, on {bench.backend}, has none of these ops at these sizes"
            )
        elif any(row.group_size != bench.world_size for row in ops if row.baseline_share):
            warnings.append(
                f"The baseline is of {bench.world_size:,} ranks: other groups may use other links"
            )
        return dataclasses.replace(
            self,
            ops=ops,
            folded_ops=tuple(map(compared, self.folded_ops)),
            warnings=(*self.warnings, *warnings),
            has_baseline=True,
        )

    def to_dict(self) -> dict[str, Any]:
        """What `commlens report --json` prints."""
        plain = dataclasses.replace(self, folded_ops=())
        result: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(plain))
        del result["folded_ops"], result["has_baseline"]
        for row in result["ops"]:
            del row["min_bytes"]  # which only folding sets apart from `bytes`
            if not self.has_baseline:
                del row["baseline_share"]
        return result


def build_report(tables: Tables, by: str = "op") -> Report:
    timeline = build_timeline(tables)
    return report_of(tables, timeline, find_stragglers(timeline), by)


def report_of(tables: Tables, timeline: Timeline, verdict: Verdict, by: str) -> Report:
    events = timeline.events
    ops = summarise_ops(events)
    unused = events["unusable"].drop_nulls().value_counts().sort("count", "unusable").reverse()
    return Report(
        schema=SCHEMA,
        world_size=tables.world_size,
        ranks=tuple(process.rank for process in tables.processes),
        events=len(events),
        dropped=tables.dropped,
        steps=summarise_steps(timeline),
        ops=ops,
        shared_busbw_bytes_per_s=shared_busbw(events),
        hidden_share=hidden_share(tables),
        stragglers=verdict.stragglers,
        slow_steps=verdict.slow_steps,
        judged_steps=verdict.judged_steps,
        slow_groups=find_slow_groups(events),
        imbalances=find_imbalances(events, timeline.parts),
        traffic=find_traffic(events, timeline.parts),
        clocks=timeline.clocks,
        by=by,
        breakdown=() if by == "op" else break_down(timeline, by),
        unused=dict(unused.rows()),
        warnings=(*tables.warnings, *find_caveats(tables, timeline.clocks)),
        folded_ops=summarise_ops(events, max_sizes=_SCREEN_SIZES)
        if len(ops) > SCREEN_ROWS
        else ops,
    )
