"""Finds transfers that are slow where one host or pair takes part."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.arrays import Groups, Integers
from commlens.analysis.ops.calls import CallArrays
from commlens.analysis.whatif.graph import Graph
from commlens.analysis.whatif.replay import Change
from commlens.analysis.whatif.step_stats import WorkTable
from commlens.analysis.whatif.suspects import Suspect

_GAIN = 0.04
_SLOWER, _LEAST_EXTRA_S = 1.5, 0.001  # per op
_LEAST_OPS, _LEAST_STEPS_SHARE = 3, 0.25


class SlowLane(NamedTuple):
    """A group, or a sender and a receiver, with the op on which it loses most."""

    action: int
    columns: list[int]
    transfer_s: float  # the median
    like_s: float
    extra_s: float  # per step


def find_link(
    graph: Graph, table: WorkTable, calls: CallArrays, hosts: Integers
) -> Iterator[Suspect]:
    """`hosts` are by the table's columns."""
    launches = _launches(graph, table, calls, hosts)
    ops = launches.group_by("operation", maintain_order=True).agg(
        pl.col("lane", "like", "row", "bytes", "transfer_s").first(),
        crosses=pl.col("host").min() != pl.col("host").max(),
    )
    # Within a host transfers are rightly faster. Sizes count as alike within a fifth.
    like = ["like", "crosses", "size"]
    flow = [*like, "lane"]
    ops = ops.with_columns(size=(4 * (pl.col("bytes") + 2).log(2)).floor())
    # Step by step, since it is no lane's fault if all are slow at once.
    usual = ops.group_by(*flow, "row").agg(usual_s=pl.col("transfer_s").median())
    usual = usual.with_columns(like_s=pl.col("usual_s").quantile(0.25, "lower").over(*like, "row"))
    least_s = pl.max_horizontal((_SLOWER - 1) * pl.col("like_s"), _LEAST_EXTRA_S)
    ops = (
        ops.join(usual, on=[*flow, "row"], maintain_order="left")
        .with_columns(extra_s=pl.col("transfer_s") - pl.col("like_s"))
        .with_columns(slow=pl.col("extra_s") >= least_s)
        .filter(pl.col("slow").any().over(flow))
        .sort(*flow, "row", maintain_order=True)
        .with_columns(slow=pl.col("slow").mean().over(*flow, "row") > 0.5)
    )
    # Chance makes any transfer slow now and then, but not in step after step.
    least_steps = max(
        _LEAST_STEPS_SHARE * launches["row"].n_unique(), min(_LEAST_OPS, len(table.steps))
    )
    spell = pl.struct(*flow, "slow").rle_id()
    ops = ops.with_columns(spell=spell).filter(
        "slow",
        pl.col("row").n_unique().over("spell") >= least_steps,
        pl.len().over("spell") >= _LEAST_OPS,
    )
    if ops.is_empty():
        return
    members = launches.join(
        ops.select("operation", "extra_s"), on="operation", maintain_order="left"
    )
    added_s = np.zeros(len(graph))
    added_s[members["action"].to_numpy()] = -members["extra_s"].to_numpy()
    lanes = _slow_lanes(ops, members, flow, launches["row"].n_unique())
    rows = ops["row"].unique().sort().to_numpy()
    if len(rows) > 0.9 * launches["row"].n_unique():
        rows = np.arange(len(table.steps))
    columns = _in_common(lanes, hosts)
    yield Suspect(
        "link", Change(transfer_s=added_s), _GAIN, rows, lanes[0].action, columns, detail=lanes
    )


def _launches(graph: Graph, table: WorkTable, calls: CallArrays, hosts: Integers) -> pl.DataFrame:
    rows = graph.with_row_index("action").filter("launches", pl.col("least_s").is_not_nan())
    call, column = (
        rows["call"].to_numpy(),
        table.process_indices.searchsorted(rows["process_index"].to_numpy()),
    )
    return rows.select(
        "action",
        "bytes",
        transfer_s="least_s",
        operation=pl.col("action") + pl.col("operation"),
        takes=calls.is_destination[call],
        row=table.steps.searchsorted(rows["step"].to_numpy()),
        column=column,
        host=hosts[column],
        lane=Groups.of(calls.sequence_key[call]).ids,
        like=calls.like[call],
    ).sort("operation", "takes", descending=[False, True], maintain_order=True)


def _slow_lanes(
    ops: pl.DataFrame, members: pl.DataFrame, flow: list[str], steps: int
) -> list[SlowLane]:
    """The worst first."""
    columns = members.group_by("operation").agg(pl.col("column").sort(), pl.col("action").first())
    flows = (
        ops.group_by(flow, maintain_order=True)
        .agg(
            pl.col("operation").first(),
            pl.col("transfer_s", "like_s").median(),
            pl.col("extra_s").sum() / steps,
        )
        .join(columns, on="operation", maintain_order="left")
        .sort(pl.col("extra_s").round(9), descending=True, maintain_order=True)
        .unique("column", keep="first", maintain_order=True)
    )
    names = "action", "column", "transfer_s", "like_s", "extra_s"
    return list(map(SlowLane._make, flows.select(names).rows()))


def _in_common(lanes: list[SlowLane], hosts: Integers) -> Integers:
    """The one rank or host that is in all slow lanes, or else all of their ranks."""
    columns = np.concatenate([lane.columns for lane in lanes])
    everyone, counts = np.unique(columns, return_counts=True)
    if (counts == len(lanes)).sum() == 1:
        return np.extract(counts == len(lanes), everyone)
    common = set.intersection(*(set(hosts[lane.columns].tolist()) for lane in lanes))
    return everyone[hosts[everyone] == common.pop()] if len(common) == 1 else everyone
