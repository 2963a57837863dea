"""The columns of `Tables.calls` that say what is known of a call, and how it behaves.

Analyses read these, and never the name of a call's origin or backend. They are not fields of an
event: they follow from `origin` and `backend`, so an export that is read back has them again.
"""

import polars as pl

from commlens.backends import backend_of, known_backend

TRAITS = ("times_exact", "waits_seen", "is_engine_kernel", "exact_recv_size", "is_replayed")


def with_traits(calls: pl.DataFrame) -> pl.DataFrame:
    """Adds each trait column that the reader has not filled in itself."""
    if set(TRAITS) <= set(calls.columns):  # as in each copy of the tables, of which there are many
        return calls
    names = calls["backend"].unique().drop_nulls()
    origin, backend = pl.col("origin"), pl.col("backend")
    is_stock_row = origin.eq_missing("trace")
    traits = {
        # A Flight Recorder dump has the times at which a watchdog noticed a start or an end.
        "times_exact": origin.ne_missing("dump"),
        # torch's own profiler rows lack the caller's waits, its futures and torch's stream ids.
        "waits_seen": ~is_stock_row,
        # An inference engine launches kernels of its own, the same in each layer, without c10d.
        "is_engine_kernel": is_stock_row
        & backend.is_in([name for name in names if not known_backend(name)]),
        "exact_recv_size": backend.is_in(
            [name for name in names if backend_of(name).exact_recv_size]
        ),
        # A CUDA graph launched it again, without a call from Python.
        "is_replayed": origin == "graph",
    }
    return calls.with_columns(
        traits[name].fill_null(False).alias(name) for name in TRAITS if name not in calls.columns
    )
