"""What ran, how large it was and how long it took."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import polars as pl

from commlens.analysis.caveats import find_caveats
from commlens.analysis.ops import OpRow, summarise_ops
from commlens.tables import Tables

SCHEMA = 1


@dataclass(frozen=True)
class Steps:
    count: int
    mean_s: float | None  # from one step's end to the next's, so the first has no time
    source: str


@dataclass(frozen=True)
class Report:
    schema: int
    world_size: int
    ranks: tuple[int, ...]
    events: int
    dropped: int
    steps: Steps | None
    ops: tuple[OpRow, ...]
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """What `commlens report --json` prints."""
        return {
            **vars(self),
            "ranks": list(self.ranks),
            "steps": self.steps and dataclasses.asdict(self.steps),
            "ops": [dict(vars(row)) for row in self.ops],
            "warnings": list(self.warnings),
        }


def build_report(tables: Tables) -> Report:
    return Report(
        schema=SCHEMA,
        world_size=tables.processes[0].world_size,
        ranks=tuple(process.rank for process in tables.processes),
        events=len(tables.launches),
        dropped=tables.dropped,
        steps=_marked_steps(tables),
        ops=summarise_ops(tables),
        warnings=(*tables.warnings, *find_caveats(tables)),
    )


def _marked_steps(tables: Tables) -> Steps | None:
    count = max(process.steps for process in tables.processes)
    if not count:
        return None
    follows = (pl.col("step").diff() == 1) & (pl.col("rank").diff() == 0)
    mean_s = tables.steps.select(pl.col("end_ns").diff().filter(follows).mean() / 1e9).item()
    return Steps(count=count, mean_s=mean_s, source="marked")
