"""Puts every rank's times on the lowest rank's clock."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.offsets import Offsets, solve
from commlens.analysis.op_table import GIVES, TAKES
from commlens.tables import Process

_DEVICE_SLACK_S = 100e-6  # a GPU's times were themselves placed on the host's clock


@dataclass(frozen=True)
class Clock:
    """A rank's clock minus the lowest rank's, in the middle of the run. Null if it isn't known."""

    rank: int
    offset_s: float | None
    error_s: float | None
    drift_ppm: float | None
    drift_error_ppm: float | None


class Clocks:
    def __init__(self, events: pl.DataFrame, processes: Sequence[Process]) -> None:
        ids: dict[str, int] = {}
        self._clock_of = {p.rank: ids.setdefault(p.clock, len(ids)) for p in processes}
        # Seconds since each clock's first launch, which a float holds to the nanosecond.
        firsts = (
            events.with_columns(clock=self.clock()).group_by("clock").agg(pl.col("launch_ns").min())
        )
        self._origins_ns = dict.fromkeys(range(len(ids)), 0) | dict(firsts.rows())
        self._offsets = (
            solve(self._orders(events), len(ids)) if len(ids) > 1 else Offsets.unknown(1)
        )

    def clock(self) -> pl.Expr:
        return pl.col("process").replace_strict(self._clock_of, return_dtype=pl.Int64)

    def error_s(self) -> pl.Expr:
        """How far an aligned time of this process is likely to be off. It can be infinite."""
        errors_s = dict(enumerate(self._offsets.likely_errors_s.tolist()))
        return self.clock().replace_strict(errors_s, return_dtype=pl.Float64)

    def align(self, frame: pl.DataFrame, *names: str) -> pl.DataFrame:
        """Adds `start` for `start_ns`, and so on, in seconds."""
        clock = frame.select(self.clock()).to_series().to_numpy()
        for name in names:
            local = frame.select(self._local_s(f"{name}_ns")).to_series()
            aligned = local - pl.Series(self._offsets.at(clock, local.to_numpy()))
            frame = frame.with_columns(aligned.alias(name))
        return frame

    def results(self) -> tuple[Clock, ...]:
        """For every rank but the lowest."""
        return tuple(self._result(*item) for item in self._clock_of.items())[1:]

    def _result(self, rank: int, clock: int) -> Clock:
        knots_s = self._offsets.knots_s
        offsets_s, errors_s = self._offsets.offsets_s[clock], self._offsets.errors_s[clock]
        middle, early = len(knots_s) // 2, len(knots_s) // 10
        if clock == 0 or not np.isfinite(errors_s[middle]):
            return Clock(rank, *[0.0 if clock == 0 else None] * 4)
        origin_s = (self._origins_ns[clock] - self._origins_ns[0]) / 1e9
        ppm = 1e6 / (knots_s[~early] - knots_s[early])
        drift_error_ppm = float((errors_s[early] + errors_s[~early]) * ppm)
        drift = (float((offsets_s[~early] - offsets_s[early]) * ppm), drift_error_ppm)
        tells_something = drift_error_ppm < self._offsets.drift_limit * 1e6
        offset = (origin_s + float(offsets_s[middle]), float(errors_s[middle]))
        return Clock(rank, *offset, *(drift if tells_something else (None, None)))

    def _local_s(self, name: str) -> pl.Expr:
        origin_ns = self.clock().replace_strict(self._origins_ns, return_dtype=pl.Int64)
        return (pl.col(name) - origin_ns) / 1e9

    def _orders(self, events: pl.DataFrame) -> pl.DataFrame:
        # An op that moves nothing need not wait, and a part of an all-to-all can be empty.
        binding = (pl.col("bytes") > 0) | (pl.col("op") == "barrier")
        binding = binding.fill_null(pl.col("op") != "all_to_all") & ~pl.col("has_empty_part")
        binding &= pl.col("origin") != "dump"  # whose times are when a watchdog noticed
        slack_s = pl.when(pl.col("device") == "cpu").then(0).otherwise(_DEVICE_SLACK_S)
        return (
            events.filter(pl.col("match").is_not_null() & binding.all().over("match"))
            .select(
                "match",
                clock=self.clock(),
                start=pl.when(GIVES).then(self._local_s("start_ns")),
                end=pl.when(TAKES).then(self._local_s("end_ns") + slack_s),
            )
            .group_by("match", "clock")
            .agg(pl.col("start").max(), pl.col("end").min())
            .filter(pl.len().over("match") > 1)
        )
