"""Finds ops that nobody is waiting in, and that will never be answered."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.hangs.mismatches import odd_ones
from commlens.record.layout import Pause
from commlens.tables.process import ProcessState


@dataclass(frozen=True)
class Unmatched:
    """Ops that some ranks launched, and that others exited without running."""

    row: Row  # the first
    count: int
    launched: list[int]
    absent: list[int]

    @property
    def at_fault(self) -> list[int]:
        return odd_ones([self.launched, self.absent])


def find_unmatched(job: Job) -> Iterator[Unmatched]:
    """Only a rank that exited with a whole record can be said never to have run an op."""
    final = {
        rank
        for rank, process in job.processes.items()
        if process.state is ProcessState.EXITED
        and process.pause is Pause.NEVER
        and not process.dropped
    }
    if final:
        yield from _collectives(job, final)
        yield from _sends(job, final)


def _collectives(job: Job, final: set[int]) -> Iterator[Unmatched]:
    examples = job.events.filter("aligned", ~pl.col("message")).unique("sequence_key")
    sizes = examples.select(
        "sequence_key", size=job.tables.calls["group_size"].gather(examples["call"])
    )
    uneven = (
        job.counts.filter(~pl.col("message"))
        .drop_nulls("count")
        .group_by("sequence_key")
        .agg(ranks=pl.len(), even=pl.min("count") == pl.max("count"))
        .join(sizes, "sequence_key")
        .filter(~pl.col("even") | pl.col("ranks").ne_missing(pl.col("size")))
    )
    for example in job.rows(examples.join(uneven, "sequence_key", "semi")):
        by_rank = job.launched_in(example.sequence_key)
        members = [rank for rank in job.members(example) if rank in final]
        least = min((by_rank.get(rank, 0) for rank in members), default=None)
        if least is not None and (most := max(by_rank.values(), default=0)) > least:
            ahead = (
                pl.col("sequence_key") == pl.lit(example.sequence_key, pl.Int64),
                pl.col("seq") > least,
            )
            launched = sorted(rank for rank, count in by_rank.items() if count > least)
            absent = [rank for rank in members if by_rank.get(rank, 0) == least]
            [row] = job.rows(job.events.filter(*ahead).sort("seq", "rank").head(1))
            yield Unmatched(row, most - least, launched, absent)


def _sends(job: Job, final: set[int]) -> Iterator[Unmatched]:
    """Over all tags, which NCCL ignores. A recv that is never answered may just be a listener."""
    counts = job.counts.filter("message")
    unsure = counts.filter(pl.col("count").is_null(), ~pl.col("sends")).select("group", peer="rank")
    sent = counts.filter("sends").group_by("group", "rank", "peer").agg(pl.col("count").sum())
    received = counts.filter(~pl.col("sends")).group_by("group", sender="peer", receiver="rank")
    extra = (
        sent.filter(pl.col("peer").is_in(sorted(final)))
        .join(unsure, on=["group", "peer"], how="anti")
        .join(
            received.agg(received=pl.col("count").sum()),
            left_on=["group", "rank", "peer"],
            right_on=["group", "sender", "receiver"],
            how="left",
        )
        .select("group", "rank", "peer", extra=pl.col("count") - pl.col("received").fill_null(0))
        .filter(pl.col("extra") > 0)
    )
    sends = job.events.filter("sends").join(extra, on=["group", "rank", "peer"]).sort("index")
    from_last = pl.int_range(pl.len()).reverse().over("group", "rank", "peer")
    firsts = sends.filter(from_last < pl.col("extra")).unique(
        ["group", "rank", "peer"], keep="first", maintain_order=True
    )
    for row, peer, count in zip(job.rows(firsts), firsts["peer"], firsts["extra"], strict=True):
        yield Unmatched(row, count, [row.rank], [peer])
