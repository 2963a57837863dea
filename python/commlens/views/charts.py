"""The page's charts, as Plotly's JSON."""

import html
from typing import Any

import numpy as np
import polars as pl

from commlens.analysis.report.building import Report
from commlens.analysis.report.overview import Matrix, Overview
from commlens.views.text import printable
from commlens.wording import size_text

Chart = dict[str, Any]

_WAIT, _QUEUE, _TRANSFER, _UNKNOWN = "#d9480f", "#adb5bd", "#1971c2", "#868e96"
_MAX_SERIES, _MAX_POINTS, _LABELLED = 10, 2000, 32


def charts_of(report: Report, overview: Overview) -> dict[str, Chart | None]:
    return {
        "blame": _blame(report, overview.blame_s) if overview.blame_s else None,
        "steps": _steps(report, overview),
        "bandwidth": _bandwidth(report),
        "timeline": _timeline(overview.events),
        "traffic": _traffic(overview.traffic_bytes) if overview.traffic_bytes else None,
    }


def _label(text: str | None) -> str:
    """Plotly reads some HTML in its labels."""
    return html.escape(printable(text or "-")[:100], quote=False)


def _axis(title: str, **options: Any) -> Chart:
    return {
        "title": {"text": title},
        "zeroline": False,
        "automargin": True,
        "ticks": "outside",
        **options,
    }


def _counting(title: str, values: list[int], **options: Any) -> Chart:
    few = max(values, default=0) - min(values, default=0) < 12
    return _axis(title, tickformat="d", **({"dtick": 1} if few else {}), **options)


def _heat_map(matrix: Matrix, scale: float, colour: str, unit: str, hover: str) -> Chart:
    return {
        "type": "heatmap",
        "x": matrix.columns,
        "y": matrix.rows,
        "z": np.round(matrix.values * scale, 3).tolist(),
        "zmin": 0,
        "colorscale": [[0, "#f8f9fa"], [1, colour]],
        "colorbar": {"title": {"text": unit}, "thickness": 12},
        "hovertemplate": f"{hover}: %{{z:,.3~f}} {unit}<extra></extra>",
    }


def _blame(report: Report, matrix: Matrix) -> Chart:
    data = [_heat_map(matrix, 1e3, _WAIT, "ms", "rank %{y}, step %{x}")]
    if report.steps and report.steps.mean_s:  # or jitter alone would be drawn in full red
        data[0]["zmax"] = max(float(matrix.values.max()), 0.1 * report.steps.mean_s) * 1e3
    if len(matrix.rows) > 4 * _LABELLED:  # one rank's row is then thinner than a pixel
        worst = report.slow_steps[:: len(report.slow_steps) // _MAX_POINTS + 1]
        data.append(
            {
                "mode": "markers",
                "x": [step.step for step in worst],
                "y": [step.rank for step in worst],
                "marker": {"symbol": "square", "size": 7, "color": _WAIT},
                "hovertemplate": "rank %{y} held up step %{x}<extra></extra>",
            }
        )
    notes = [
        {"xref": "paper", "x": 0, "y": each.rank, "text": f"rank {each.rank}", "showarrow": False}
        | {"xanchor": "left", "yanchor": "bottom", "bgcolor": "white"}
        for each in report.stragglers[: 5 * (len(matrix.rows) > _LABELLED)]
    ]
    margin = matrix.rows_merged / 2
    span = [matrix.rows[-1] + margin, matrix.rows[0] - margin]
    layout = {
        "xaxis": _counting("step", matrix.columns, showgrid=False),
        "yaxis": _counting("rank", matrix.rows, range=span, showgrid=False),
        "annotations": notes,
        "height": min(160 + 22 * len(matrix.rows), 520),
    }
    return {"data": data, "layout": layout}


def _traffic(matrix: Matrix) -> Chart:
    power = min(int(np.log2(max(matrix.values.max(), 1)) // 10), 4)
    unit = size_text(1024**power).split()[-1]
    data = [_heat_map(matrix, 1024.0**-power, _TRANSFER, unit, "rank %{y} to rank %{x}")]
    layout = {
        "xaxis": _counting("receiver", matrix.columns, showgrid=False, constrain="domain"),
        "yaxis": _counting(
            "sender",
            matrix.rows,
            autorange="reversed",
            showgrid=False,
            scaleanchor="x",
            constrain="domain",
        ),
        "height": min(260 + 20 * len(matrix.rows), 560),
    }
    return {"data": data, "layout": layout}


def _steps(report: Report, overview: Overview) -> Chart | None:
    if overview.steps.is_empty():
        return None
    steps, slow = overview.steps["step"].to_list(), {step.step for step in report.slow_steps}
    line = {
        "mode": "lines+markers",
        "x": steps,
        "y": (overview.steps["step_s"] * 1e3).round(3).to_list(),
        "line": {"color": _QUEUE, "width": 1},
        "marker": {"color": [_WAIT if step in slow else _TRANSFER for step in steps], "size": 6},
        "hovertemplate": "step %{x}: %{y:,.4~r} ms<extra></extra>",
    }
    layout = {"xaxis": _counting("step", steps), "yaxis": _axis("ms", rangemode="tozero")}
    return {"data": [line], "layout": layout}


def _bandwidth(report: Report) -> Chart | None:
    series: dict[str, list[tuple[int, float, float, float]]] = {}
    for row in report.ops[:_MAX_POINTS]:
        if row.bytes and (spread := row.busbw_bytes_per_s or row.raw_busbw_bytes_per_s):
            name = f"{row.op}, {row.group or '?'}{'' if row.busbw_bytes_per_s else ' (raw)'}"
            series.setdefault(name, []).append((row.bytes, spread.p50, spread.p01, spread.p90))
    if not series:
        return None
    data = []
    for name, points in list(series.items())[:_MAX_SERIES]:
        sizes, middle, low, high = np.array(sorted(points)).T
        bars = {"array": (high - middle).tolist(), "arrayminus": (middle - low).tolist()}
        data.append(
            {
                "mode": "markers",
                "name": _label(name),
                "x": sizes.tolist(),
                "y": middle.tolist(),
                "text": [size_text(int(size)) for size in sizes],
                "marker": {"size": 9},
                "error_y": bars | {"thickness": 1, "width": 2},
                "hovertemplate": "%{text}: %{y:.3s}B/s",
            }
        )
    powers = np.log2([size for points in series.values() for size, *_ in points])
    first, last = int(powers.min() - 0.5), int(powers.max() + 1.5)
    ticks = [2**power for power in range(first, last + 1, (last - first) // 6 + 1)]
    labels = {"tickvals": ticks, "ticktext": list(map(size_text, ticks))}
    span = (np.array([first, last]) * np.log10(2)).tolist()
    layout = {
        "xaxis": _axis("size", type="log", range=span, **labels),
        "yaxis": _axis("bus bandwidth", rangemode="tozero", tickformat="~s", ticksuffix="B/s"),
        "showlegend": True,
    }
    return {"data": data, "layout": layout}


def _timeline(events: pl.DataFrame) -> Chart | None:
    events = events.drop_nulls("end")
    if events.is_empty():
        return None
    moving = pl.col("arrival") + pl.col("queue_s")
    unsplit = pl.col("transfer_s").is_null()
    origin_s = events["begin"].min()
    data = []
    for name, colour, start, end in (
        ("queue", _QUEUE, pl.col("arrival"), moving),
        (
            "in flight",
            _UNKNOWN,
            pl.when(unsplit).then(pl.coalesce("arrival", "begin")),
            pl.col("end"),
        ),
        ("wait", _WAIT, pl.col("begin"), pl.col("arrival")),
        ("transfer", _TRANSFER, moving, pl.col("end")),
    ):
        parts = events.with_columns(base=(start - origin_s) * 1e3, length=(end - start) * 1e3)
        if len(parts := parts.filter(pl.col("length") > 1e-4)):
            texts = [
                f"{_label(op)} on {_label(group)}, {size_text(size)}, at {_label(where or '')}"
                for op, group, size, where in parts.select("op", "group", "bytes", "where").rows()
            ]
            bars: Chart = {"type": "bar", "orientation": "h", "name": name, "hovertext": texts}
            bars |= {
                "y": parts["process"].cast(pl.String).to_list(),
                "x": parts["length"].round(4).to_list(),
            }
            bars |= {"base": parts["base"].round(4).to_list(), "customdata": bars["x"]}
            bars |= {"marker": {"color": colour, "line": {"width": 0}}}
            data.append(bars | {"hovertemplate": "%{hovertext}<br>%{customdata:,.3~r} ms"})
    ranks = events["process"].unique().sort().cast(pl.String).to_list()
    order = {
        "type": "category",
        "categoryarray": ranks,
        "autorange": "reversed",
        "fixedrange": True,
    }
    layout = {
        "barmode": "overlay",
        "xaxis": _axis("ms"),
        "yaxis": _axis("rank", dtick=1, **order),
        "showlegend": True,
        "height": 170 + 16 * len(ranks),
    }
    return {"data": data, "layout": layout}
