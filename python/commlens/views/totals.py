"""One process's record summed up, for use inside the job and so without Polars."""

import numpy as np

from commlens.record import layout
from commlens.record.decoding import Record
from commlens.record.launches import unpack
from commlens.views.text import UPPER_BOUND_NOTE, columns_text, timed_text
from commlens.wording import plural, size_text, time_text

_ROWS = 50  # about two screens
_KEY = ["op", "backend", "group", "dtype", "bytes"]
_HEAD = ["op", "backend", "group", "dtype", "size", "count", "mean", "total"]


def totals_text(record: Record | None) -> str:
    if record is None or not len(record):
        return "No communication has been recorded."
    columns = unpack([record.piece]).columns
    keys: dict[tuple[str, ...], int] = {}
    calls = [call.fields() for call in record.calls]
    row_of_call = [keys.setdefault(tuple(call[name] for name in _KEY), len(keys)) for call in calls]
    rows = np.array(row_of_call)[columns["call"].values]
    is_async = np.array([call["async_op"] for call in calls])[columns["call"].values]
    status = columns["status"].values
    timed = columns["end_ns"].valid & (status == layout.OK)
    observed = columns["timing"].values == layout.TIMINGS.index("observed")
    duration_s = timed * (columns["end_ns"].values - columns["start_ns"].values) / 1e9
    count, timed_count, total_s, bounds = (
        np.bincount(rows, weights, minlength=len(keys))
        for weights in (None, timed, duration_s, timed & observed & is_async)
    )

    cells = []
    for (*names, size), row in sorted(keys.items(), key=lambda item: -total_s[item[1]])[:_ROWS]:
        times = (total_s[row] / timed_count[row], total_s[row]) if timed_count[row] else (None,) * 2
        cells.append(
            [
                *(name or "-" for name in names),
                size_text(int(size)),
                f"{count[row]:,}",
                *(timed_text(seconds, upper_bound=bounds[row] > 0) for seconds in times),
            ]
        )
    lines = [columns_text(_HEAD, cells, left=4)]
    if len(keys) > _ROWS:
        lines.append(f"... and {plural(len(keys) - _ROWS, 'more row')}.")
    if bounds.any():
        lines.append(UPPER_BOUND_NOTE)
    untimed = {
        "failed": (status == layout.FAILED).sum(),
        "pending": (status == layout.PENDING).sum(),
        "dropped to make room": record.dropped,
    }
    lines += [f"{plural(int(n), 'event')} {state}." for state, n in untimed.items() if n]
    if record.dropped and record.totals:
        lines += ["", "The whole run:", _whole_run_text(record)]
    return "\n".join(lines)


def _whole_run_text(record: Record) -> str:
    cells = [
        [
            *(total[name] or "-" for name in _KEY[:3]),
            f"{total['events']:,}",
            size_text(total["bytes"]),
            time_text(total["duration_ns"] / 1e9 if total["timed"] else None),
        ]
        for total in sorted(record.totals, key=lambda total: -total["duration_ns"])[:_ROWS]
    ]
    return columns_text([*_KEY[:3], "count", "bytes", "total"], cells, left=3)
