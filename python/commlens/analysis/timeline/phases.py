"""The `phases` table: when a rank loads data, and runs forward, backward and the optimizer."""

import functools

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Integers
from commlens.tables import ranges
from commlens.tables.job import Tables


class Phases:
    """A job's phases. A rank's are read when they are first asked for, and only once.

    Each has its times on the host, and on a GPU also when the compute stream reached its edges.
    """

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.of = functools.cache(self._read)

    def _read(self, process_index: int) -> pl.DataFrame:
        one = slice(process_index, process_index + 1)
        if len(phases := self._tables.phases(one)):
            return phases
        # A record of an older format still has the range that torch opens around a batch.
        loads = self._tables.ranges(one).filter(pl.col("name").str.starts_with(ranges.LOADER))
        loads = loads.select("rank", "thread", "start_ns", "end_ns", phase=pl.lit("data"))
        return pl.concat([phases, loads], how="diagonal")

    def host_is_ahead(self, process_index: int, at_ns: Integers) -> Flags:
        """Whether, at each instant, the GPU had yet to reach an edge that its host had passed.

        The GPU then has all the work that it can take, whatever its host is doing.
        """
        edges = pl.concat(
            self.of(process_index).select(host=f"{edge}_ns", device=f"device_{edge}_ns")
            for edge in ("start", "end")
        )
        edges = edges.drop_nulls().sort("host")
        reached_ns = np.append(0, np.maximum.accumulate(edges["device"].to_numpy()))
        return np.asarray(reached_ns[edges["host"].to_numpy().searchsorted(at_ns)] > at_ns)
