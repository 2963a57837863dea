"""Finds the events, one per rank, that are the same collective or the two ends of a message."""

import polars as pl

from commlens.analysis.op_table import IS_MESSAGE, RECEIVER, SENDER


def match_events(events: pl.DataFrame) -> pl.DataFrame:
    """Adds `operation`, `unusable` and, where all of an operation's events are usable, `match`.

    An operation is named by the `index` of its first event. It is null without a number to go by.
    """
    numbered = pl.col("seq_aligned") & pl.col("seq").is_not_null()
    numbered &= ~IS_MESSAGE | pl.col("peer").is_not_null()
    fault = (
        pl.when(pl.col("status") != "ok")
        .then("status")
        .when(pl.col("start_ns").is_null() | pl.col("end_ns").is_null())
        .then(pl.lit("untimed"))
        .when(~numbered)
        .then(pl.lit("unnumbered"))
    )
    events = events.with_columns(
        unusable=fault,
        sender=SENDER,
        receiver=RECEIVER,
        numbered=numbered,
    )
    key = ["numbered", "group_id", "seq", "sender", "receiver", "tag"]
    events = events.with_columns(
        operation=pl.when("numbered").then(pl.col("index").min().over(key))
    )

    needed = pl.when(IS_MESSAGE).then(2).otherwise("group_size")
    whole = pl.col("unusable").is_null().sum().over("operation").eq_missing(needed)
    whole &= pl.len().over("operation") == needed
    agreed = IS_MESSAGE | (pl.col("op") == pl.col("op").first()).all().over("operation")
    theirs = pl.when(~whole).then(pl.lit("peers_missing")).when(~agreed).then(pl.lit("mismatched"))
    return (
        events.with_columns(unusable=pl.coalesce("unusable", theirs))
        .with_columns(match=pl.when(pl.col("unusable").is_null()).then("operation"))
        .drop("sender", "receiver", "numbered")
    )
