"""Finds a collective whose arguments fit, though its ranks run it for different things."""

from collections.abc import Collection, Iterator

import polars as pl

from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.hangs.mismatches import Mismatch

# A framework runs these for its own ends, so no other op can stand in for one. DDP's join does, but
# says so.
_EXCLUSIVE = pl.col("purpose").str.contains("^(ddp_(bucket|buffers|unused)|fsdp_|zero_|batch_norm)")


def find_module_mismatches(job: Job, astray: Collection[int]) -> Iterator[Mismatch]:
    """Yields each group's first, but for the sequences that are known to be `astray`."""
    # Without the user's frames, a stack may just not show what its op is for.
    is_known = pl.col("user_site").is_not_null() & pl.col("purpose").ne_missing("ddp_join")
    what = pl.when(_EXCLUSIVE).then(pl.struct("purpose", "module").hash()).otherwise(0)
    calls = job.tables.calls.select(what=pl.when(is_known).then(what))["what"]
    if calls.drop_nulls().n_unique() < 2:
        return
    events = job.events.filter("aligned", ~pl.col("message"), pl.col("seq").is_not_null())
    events = events.select("index", "sequence_key", "seq", what=calls.gather(events["call"]))
    differing = (
        events.drop_nulls("what")
        .filter((pl.min("what") != pl.max("what")).over("sequence_key", "seq"))
        .group_by("sequence_key", "seq")
        .agg("index")
        .sort("seq", "sequence_key")
        .group_by("sequence_key", maintain_order=True)
        .agg(pl.col("index").first(), count=pl.len())
    )
    for sequence_key, indexes, count in differing.rows():
        if sequence_key not in astray:
            rows = job.rows(job.events[sorted(indexes)])
            yield Mismatch.among("module", [(_value(row), row) for row in rows], count)


def _value(row: Row) -> str:
    if (row.purpose or "").startswith("fsdp_"):
        return row.module or "the root module"
    return row.purpose or "the job's own op"
