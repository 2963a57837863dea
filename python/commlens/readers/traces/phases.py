"""A trace's phases, by the same rules as the recorder has for a record's."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from commlens.readers.traces.file import Trace
from commlens.record.column import Integers
from commlens.tables import ranges
from commlens.tables.schemas import PHASE_SCHEMA

_NAMED = {ranges.LOADER: "data", ranges.DDP_FORWARD: "forward", ranges.OPTIMIZER: "optimizer"}
# Autograd goes from one node to the next within this. A longer gap may hold a forward pass.
_NEXT_NODE_US = 1000


def phases_of(trace: Trace, rank: int) -> dict[str, Any]:
    """Returns the columns of `PHASE_SCHEMA`."""
    # A thread that only prefetches batches holds no step up.
    threads = {span.thread for span in trace.ranges if not span.name.startswith(ranges.LOADER)}
    spans = [
        (span.start_us, span.end_us, phase)
        for span in trace.ranges
        for prefix, phase in _NAMED.items()
        if span.name.startswith(prefix) and (span.thread in threads or not threads)
    ]
    rows, busy_until_us, is_named = [], None, False
    for start_us, end_us, phase in sorted(spans + _backward_passes(trace)):
        # A forward pass that has no name is all that lies between another phase and a backward one.
        if phase == "backward" and not is_named and busy_until_us and busy_until_us < start_us:
            rows.append(("forward", True, busy_until_us, start_us))
        rows.append((phase, False, start_us, end_us))
        is_named = phase == "forward" or (is_named and phase != "optimizer")
        busy_until_us = max(busy_until_us or end_us, end_us)
    times_us = np.array([row[2:] for row in rows]).reshape(-1, 2)
    host_ns = _in_ns(trace, times_us)
    columns = {
        "rank": [rank] * len(rows),
        "phase": [row[0] for row in rows],
        "implied": [row[1] for row in rows],
        "start_ns": host_ns[:, 0],
        "end_ns": host_ns[:, 1],
    }
    if rows and trace.compute and trace.launches:
        device_ns = _in_ns(trace, _reached_us(trace, times_us))
        columns |= {"device_start_ns": device_ns[:, 0], "device_end_ns": device_ns[:, 1]}
    return dict.fromkeys(PHASE_SCHEMA, [None] * len(rows)) | columns


def phases_frame(of_traces: Iterable[dict[str, Any]]) -> pl.DataFrame:
    return pl.concat(pl.DataFrame(columns, PHASE_SCHEMA) for columns in of_traces)


def _backward_passes(trace: Trace) -> list[tuple[float, float, str]]:
    nodes_us = np.frombuffer(trace.backward_us).reshape(-1, 2)
    if not len(nodes_us):
        return []
    nodes_us = nodes_us[nodes_us[:, 0].argsort()]
    reach_us = np.maximum.accumulate(nodes_us[:, 1])
    opens = np.append(True, nodes_us[1:, 0] > reach_us[:-1] + _NEXT_NODE_US)
    bounds_us = zip(nodes_us[opens, 0].tolist(), reach_us[np.roll(opens, -1)].tolist(), strict=True)
    return [(start_us, end_us, "backward") for start_us, end_us in bounds_us]


def launched_us(trace: Trace, correlations: np.ndarray) -> np.ndarray:
    """When these kernels were launched: at minus infinity if that was before the profile."""
    launches = (trace.launches.get(int(each)) for each in correlations.tolist())
    return np.array([each.start_us if each else -np.inf for each in launches])


def _reached_us(trace: Trace, host_us: np.ndarray) -> np.ndarray:
    """When the GPU had done all that its host had launched by these times."""
    kernels = trace.compute_table
    launches_us = launched_us(trace, kernels[:, 2])
    order = launches_us.argsort()
    done_us = np.append(-np.inf, np.maximum.accumulate(kernels[order, 1]))
    return np.asarray(np.maximum(host_us, done_us[launches_us[order].searchsorted(host_us)]))


def _in_ns(trace: Trace, times_us: np.ndarray) -> Integers:
    return np.array(list(map(trace.ns, times_us.ravel().tolist())), np.int64).reshape(-1, 2)
