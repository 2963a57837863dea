"""Finds ops that nobody is waiting in, and that will never be answered."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from commlens.analysis.diagnosis.job import Job, Row
from commlens.analysis.diagnosis.mismatches import odd_ones
from commlens.record.layout import Pause
from commlens.tables.job import Life


@dataclass(frozen=True)
class Unmatched:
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
        if process.life is Life.EXITED and process.pause is Pause.NEVER and not process.dropped
    }
    if final:
        yield from _collectives(job, final)
        yield from _sends(job, final)


def _collectives(job: Job, final: set[int]) -> Iterator[Unmatched]:
    examples = job.events.filter("aligned", ~pl.col("message")).unique("lane")
    sizes = examples.select("lane", size=job.tables.calls["group_size"].gather(examples["call"]))
    lanes = (
        job.counts.filter(~pl.col("message"))
        .drop_nulls("count")
        .group_by("lane")
        .agg("rank", "count", ranks=pl.len(), even=pl.min("count") == pl.max("count"))
        .join(sizes, "lane")
        .filter(~pl.col("even") | pl.col("ranks").ne_missing(pl.col("size")))
        .select("lane", "rank", "count")
    )
    counts = {lane: dict(zip(*pair, strict=True)) for lane, *pair in lanes.rows()}
    for example in job.rows(examples.join(lanes, "lane", "semi")):
        by_rank = counts.get(example.lane, {})
        members = [rank for rank in job.members(example) if rank in final]
        least = min((by_rank.get(rank, 0) for rank in members), default=None)
        if least is not None and (most := max(by_rank.values(), default=0)) > least:
            ahead = pl.col("lane") == pl.lit(example.lane, pl.Int64), pl.col("seq") > least
            launched = sorted(rank for rank, count in by_rank.items() if count > least)
            absent = [rank for rank in members if by_rank.get(rank, 0) == least]
            [row] = job.rows(job.events.filter(*ahead).sort("seq", "rank").head(1))
            yield Unmatched(row, most - least, launched, absent)


def _sends(job: Job, final: set[int]) -> Iterator[Unmatched]:
    """Over all tags, which NCCL ignores. A recv that is never answered may just be a listener."""
    lanes = job.counts.filter("message")
    unsure = lanes.filter(pl.col("count").is_null(), ~pl.col("sends")).select("group", peer="rank")
    sent = lanes.filter("sends").group_by("group", "rank", "peer").agg(pl.col("count").sum())
    received = lanes.filter(~pl.col("sends")).group_by("group", sender="peer", receiver="rank")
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
