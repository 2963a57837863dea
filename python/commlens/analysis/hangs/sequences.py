"""One rank's collectives in one group, as a sequence of calls."""

from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Integers
from commlens.analysis.hangs.job import Job

_MOST_OPS = 20_000  # on either side of the trouble: several steps of a large model, and cheap


class Sequence(NamedTuple):
    """A rank's collectives in one group, with consecutive numbers from `first_seq` on."""

    first_seq: int
    indexes: Integers  # of the job's events
    calls: Integers  # the same for ops that come from the same stack
    sized: Integers  # and that have the same size, too
    forward: Integers  # how many forward passes had begun, or -1
    is_bucket: Flags

    def since(self, seq: int) -> "Sequence":
        return Sequence._make([seq, *(each[seq - self.first_seq :] for each in self[1:])])

    def opens_pass(self) -> Flags:
        """A backward pass counts once, however many of DDP's buckets it reduces."""
        follows = (
            self.is_bucket & np.roll(self.is_bucket, 1) & (np.diff(self.forward, prepend=-2) == 0)
        )
        return np.asarray(~(follows & (self.forward >= 0)))


def sequences_of(
    job: Job, sequence_key: int, ranks: tuple[int, int], seq: int
) -> list[Sequence] | None:
    """Two ranks' around an op, from the same number on. None if their lines aren't known."""
    near = pl.col("seq").is_between(seq - _MOST_OPS, seq + _MOST_OPS)
    events = job.events.filter(
        pl.col("rank").is_in(ranks), near, sequence_key=pl.lit(sequence_key, pl.Int64)
    )
    found = [_sequence(job, events.filter(rank=rank).sort("seq"), seq) for rank in ranks]
    both = [each for each in found if each is not None]
    if len(both) < len(ranks):
        return None
    return [each.since(max(each.first_seq for each in both)) for each in both]


def _sequence(job: Job, events: pl.DataFrame, seq: int) -> Sequence | None:
    # What a rank does after a failure is its handling of the error.
    failed = (pl.col("status") == "failed") & (pl.col("seq") >= seq)
    events = events.filter(failed.cum_sum().shift(fill_value=0) == 0)
    run = (pl.col("seq").diff() != 1).fill_null(True).cum_sum()
    events = events.filter(run == run.filter(pl.col("seq") <= seq).max())
    calls = job.call_keys[events["call"]]
    if events.is_empty() or events["seq"][-1] < seq - 1 or not calls["located"].any():
        return None
    # An op that failed has its error in the place of that count.
    forward = job.tables.launches["forward"].gather(events["index"]).fill_null(-1).to_numpy()
    return Sequence(
        events["seq"][0],
        events["index"].to_numpy().astype(np.int64),
        calls["key"].to_numpy(),
        calls["sized"].to_numpy(),
        forward,
        calls["is_bucket"].to_numpy(),
    )
