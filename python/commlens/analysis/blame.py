"""Follows exposed waiting back to the rank where it began."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from commlens.analysis.offsets import Floats
from commlens.analysis.op_table import DIRECTION, IS_MESSAGE

_MAX_HOPS = 256


def trace_blame(events: pl.DataFrame) -> Floats:
    """Per event, the seconds that others were blocked because its rank came late to it.

    A wait is charged to the rank that came last. But as far as that rank had itself waited more
    than the waiter since the two last met, the charge passes on to those waits.
    """
    late_error_s = pl.col("clock_error_s").gather(pl.col("late"))
    same_clock = pl.col("clock") == pl.col("clock").gather(pl.col("late"))
    certain = same_clock | (pl.col("wait_s") > pl.col("clock_error_s") + late_error_s)
    waits = events.filter((pl.col("exposed_s") > 0) & certain).sort("process", "held_from")
    blame_s = np.zeros(len(events))
    if waits.is_empty():
        return blame_s

    exposed_s, late = waits["exposed_s"].to_numpy(), waits["late"].to_numpy()
    firsts, lasts = _waits_since_meeting(events, waits)

    def total(values: Floats, of: NDArray[np.int64]) -> Floats:
        sums = np.concatenate([[0], np.cumsum(values)])
        return np.asarray(sums[lasts[of]] - sums[firsts[of]])

    inherited_s = total(exposed_s, late) - total(exposed_s, waits["index"].to_numpy())
    # Squared, so that one real delay isn't diluted among the many small waits of jitter.
    weights = exposed_s**2
    upstream = total(weights, late)
    passed = np.where(upstream > 1e-10, np.clip(inherited_s / exposed_s, 0, 1), 0)
    passed_per_weight = passed / np.maximum(upstream, 1e-10)

    charge_s = exposed_s
    for _ in range(_MAX_HOPS):
        blame_s += np.bincount(late, charge_s * (1 - passed), len(events))
        spread = charge_s * passed_per_weight
        edges = np.bincount(firsts[late], spread, len(waits) + 1)
        edges -= np.bincount(lasts[late], spread, len(waits) + 1)
        charge_s = np.cumsum(edges)[:-1].clip(0) * weights
        if charge_s.sum() < 1e-4 * exposed_s.sum():
            break
    return blame_s


def _waits_since_meeting(
    events: pl.DataFrame, waits: pl.DataFrame
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Per event, the range of `waits` that its process had since it last met these peers."""
    lane = ["process", "group_id", "peer", "direction"]
    met = pl.when(IS_MESSAGE).then(pl.coalesce("held_to", "begin")).otherwise("held_to")
    windows = (
        events.with_columns(met=met, direction=DIRECTION)
        .select("process", "begin", since=pl.col("met").shift().forward_fill().over(lane))
        .with_columns(since=pl.min_horizontal(pl.col("since").fill_null(-np.inf), "begin"))
    )
    times_s = waits["held_from"].to_numpy()
    low_s, span_s = times_s.min(), np.ptp(times_s) + 2

    def key(frame: pl.DataFrame, time: str) -> Floats:
        within_s = (frame[time].to_numpy() - low_s).clip(-0.5, span_s - 1)
        return np.asarray(frame["process"].to_numpy() * span_s + within_s)

    keys = key(waits, "held_from")
    return np.searchsorted(keys, key(windows, "since")), np.searchsorted(
        keys, key(windows, "begin")
    )
