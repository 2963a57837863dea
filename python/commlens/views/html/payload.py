"""What the page's scripts draw from. Each part is gzipped JSON, unpacked when it is first shown."""

import base64
import gzip
from typing import Any

import msgspec
import numpy as np
import polars as pl

from commlens.analysis.arrays import Floats
from commlens.analysis.overview.building import Overview, StepMap
from commlens.analysis.overview.steps import StepEvents
from commlens.analysis.stats.report import Report
from commlens.tables.ops import IS_MESSAGE
from commlens.views.text import printable
from commlens.wording import group_text, runs_text

_MOST_TEXT, _MOST_POINTS = 200, 2000  # a chart can show no longer labels, and no more points
_MOST_EVENTS = 1_500_000  # however well they compress, since packing them takes time


def packed(value: Any) -> str:
    return base64.b64encode(gzip.compress(msgspec.json.encode(value), 6, mtime=0)).decode()


def run_payload(report: Report, overview: Overview) -> dict[str, Any]:
    members = {
        name: runs_text("rank", list(runs))
        if all(run.step == 1 for run in runs)
        else _strided(runs)
        for name, runs in overview.members.items()
    }
    groups = overview.groups.with_columns(
        members=pl.col("group_id").replace_strict(members, default=None, return_dtype=pl.String)
    )
    traffic = overview.traffic
    return {
        "worldSize": report.world_size,
        "meanStep": overview.mean_step_s,
        "hasIdleTime": bool(report.idle_s),
        "ranks": _columns(overview.ranks),
        "ops": _columns(overview.ops),
        "groups": _columns(groups.drop("group_id")),
        "map": overview.map and _map(overview.map),
        "bandwidth": _bandwidth(report),
        "traffic": traffic and {"merged": traffic.merged, "bytes": traffic.bytes.round().tolist()},
    }


def step_payloads(overview: Overview, room_bytes: int) -> dict[str, str]:
    """By step, as many as fit. The first always does."""
    steps: dict[str, str] = {}
    events = 0
    for each in overview.steps:
        text = packed(_step(each))
        room_bytes, events = room_bytes - len(text), events + len(each.events)
        if steps and (room_bytes < 0 or events > _MOST_EVENTS):
            break
        steps["all" if each.step is None else str(each.step)] = text
    return steps


def _strided(runs: tuple[range, ...]) -> str:
    ranks = [str(rank) for run in runs[:3] for rank in run[:3]][:3]
    count = sum(map(len, runs))
    return f"ranks {', '.join(ranks)}" + f", ... {runs[-1][-1]}" * (count > 3)


def _columns(frame: pl.DataFrame) -> dict[str, Any]:
    """Text is a list of its values and an index into that. Figures keep four digits."""
    columns: dict[str, Any] = {}
    for column in frame:
        if column.dtype == pl.String:
            texts = column.drop_nulls().unique().sort()
            index = (column.rank("dense").cast(pl.Int64) - 1).to_list()
            shown = [printable(text[:_MOST_TEXT]) for text in texts]
            columns[column.name] = {"texts": shown, "index": index}
        else:
            figures = column.round_sig_figs(4) if column.dtype.is_float() else column
            columns[column.name] = figures.to_list()
    return columns


def _rounded(values: Floats) -> list[Any]:
    return list(
        pl.Series(values.ravel()).round_sig_figs(2).to_numpy().reshape(values.shape).tolist()
    )


def _map(steps: StepMap) -> dict[str, Any]:
    # Less than a thousandth of a step can't be seen, and zeros take no room.
    least_s = np.nanmin(steps.step_s, initial=np.inf) / 1000
    return {
        **{name: getattr(steps, name).tolist() for name in ("firsts", "lasts", "longest")},
        "unfinished": steps.unfinished.tolist(),
        "step": steps.step_s.round(6).tolist(),
        "excess": _rounded(np.where(steps.excess_s < least_s, 0, steps.excess_s)),
    }


def _bandwidth(report: Report) -> dict[str, Any]:
    series: dict[str, list[list[float]]] = {}
    rows = [
        row
        for row in report.ops
        if row.bytes and (row.busbw_bytes_per_s or row.raw_busbw_bytes_per_s)
    ]
    for row in rows[:_MOST_POINTS]:
        spread = row.busbw_bytes_per_s or row.raw_busbw_bytes_per_s
        assert spread is not None and row.bytes is not None
        name = printable(f"{row.op}, {group_text(row.group, row.group_size)}"[:_MOST_TEXT])
        point = [row.bytes, spread.p50, spread.p01, spread.p90, row.busbw_bytes_per_s is None]
        series.setdefault(name, []).append(point)
    return {"series": list(series.items()), "leftOut": max(len(rows) - _MOST_POINTS, 0)}


def _step(step: StepEvents) -> dict[str, Any]:
    """Times are microseconds: a start from the step's, and the rest from the op's own start."""
    events, first_op_s = step.events, step.events.select(pl.min("begin")).item()
    origin_s = min(first_op_s, step.path[0].from_s) if step.path else first_op_s

    def us(seconds: pl.Expr) -> pl.Expr:
        return (seconds * 1e6).round().cast(pl.Int64, strict=False)

    until = pl.when(pl.col("status") == "pending").then(pl.col("seen")).otherwise(pl.col("end"))
    frame = events.select(
        "op",
        "group",
        "where",
        "status",
        "bytes",
        "peer",
        "seq",
        "finding",
        "mention",
        late="late_rank",
        # Of a batch of sends and recvs on a GPU, only one has a start of its own.
        started=pl.col("start").is_not_null() | IS_MESSAGE,
        rank="process",
        start=us(pl.col("begin") - origin_s),
        duration=us((until - pl.col("begin")).clip(0)),
        wait=us(pl.col("wait_s")),
        queue=us(pl.col("queue_s")),
        split=pl.col("transfer_s").is_not_null(),
        bound=(pl.col("timing") == "observed") & pl.col("async_op").fill_null(False),
    )
    path = [
        (rank, round((from_s - origin_s) * 1e6), round((to_s - origin_s) * 1e6), is_transfer)
        for rank, from_s, to_s, is_transfer in step.path or ()
    ]
    return {
        "events": _columns(frame),
        "path": path or None,
        "ranks": step.ranks,
        "leftOut": step.left_out,
    }
