"""When each rank's caller was held up, as opposed to communication that overlapped its work."""

import polars as pl

from commlens.analysis.intervals import latest_earlier, with_fresh_part


def with_blocking(events: pl.DataFrame) -> pl.DataFrame:
    """Adds `held_from`, `held_to` and `estimated`, and each event's part of four unions.

    They are `blocked_s`, `exposed_s` (blocked while waiting for another rank), `in_flight_s`
    and `active_s` (in flight with every rank there).
    """
    events = events.join(_estimates(events), on="index", how="left", maintain_order="left")
    events = events.with_columns(
        estimated=pl.col("burst_end").is_not_null(),
        held_from=pl.coalesce("last_launch", "blocked_start"),
        held_to=pl.coalesce("burst_end", "blocked_end"),
    )
    exposed_to = pl.when(pl.col("held_to") < pl.col("arrival")).then("held_to").otherwise("arrival")
    seen_end = pl.when(pl.col("unusable").ne_missing("end_seen_late")).then("end")
    for name, start, end in (
        ("blocked_s", pl.col("held_from"), pl.col("held_to")),
        ("exposed_s", pl.col("held_from"), exposed_to),
        ("in_flight_s", pl.col("start"), pl.coalesce(seen_end, "arrival")),
        ("active_s", pl.col("arrival"), seen_end),
    ):
        events = with_fresh_part(events, name, start, end)
    return events


def _estimates(events: pl.DataFrame) -> pl.DataFrame:
    """DDP waits on futures, unseen. It does so after its last launch, until all of them have ended.

    A burst is a step's such ops, or without steps those that overlap. The rank can't have been
    blocked before the last op of any kind that it started, or was held by, during the burst.
    """
    unseen = pl.col("future_taken") & pl.col("blocked_start").is_null() & (pl.col("status") == "ok")
    ops = events.filter(unseen).drop_nulls(["start", "end"])
    apart = pl.col("start") > latest_earlier("end", ["process"])
    new_step = pl.col("step").diff().over("process") != 0
    # In a stock trace any op may be one that the caller waited for at once.
    opens = (
        pl.when(pl.col("step").is_null() | (pl.col("origin") == "trace"))
        .then(apart)
        .otherwise(new_step)
        .fill_null(True)
    )
    bursts = (
        ops.with_columns(burst=opens.cum_sum())
        .group_by("burst")
        .agg(pl.col("index", "process", "step").last(), burst_end=pl.col("end").max())
        .sort("burst_end")
    )
    activity = events.select(
        "process", "begin", last_step="step", last_launch=pl.max_horizontal("begin", "blocked_end")
    )
    return (
        bursts.join_asof(
            activity.sort("begin"),
            left_on="burst_end",
            right_on="begin",
            by="process",
            check_sortedness=False,
        )
        .filter(
            pl.col("last_launch") < pl.col("burst_end"),
            pl.col("last_step").eq_missing(pl.col("step")),
        )
        .select("index", "last_launch", "burst_end")
    )
