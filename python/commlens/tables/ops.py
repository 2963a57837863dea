"""What the analyses need to know of each op."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import polars as pl


class Side(enum.Enum):
    """Which ranks of a group send an op's data, or receive it."""

    NOBODY = enum.auto()
    ALL = enum.auto()
    ROOT = enum.auto()


class Op(NamedTuple):
    """The traits of one kind of op: how its bandwidth counts, and who waits for whom."""

    bus_factor: float | None  # from algorithm bandwidth to bus bandwidth, as in nccl-tests
    per_peer: bool  # the factor is also multiplied by (n - 1) / n
    sources: Side  # these must have started...
    destinations: Side  # ...before these can end
    sized_by: str | None = "input_shapes"  # the tensors whose size is the same on all ranks


OPS = {
    "all_reduce": Op(2, True, Side.ALL, Side.ALL),
    "all_gather": Op(1, True, Side.ALL, Side.ALL, "output_shapes"),
    "reduce_scatter": Op(1, True, Side.ALL, Side.ALL),
    "all_to_all": Op(1, True, Side.ALL, Side.ALL),
    "gather": Op(1, True, Side.ALL, Side.ROOT),
    "scatter": Op(1, True, Side.ROOT, Side.ALL, "output_shapes"),
    "broadcast": Op(1, False, Side.ROOT, Side.ALL),
    "reduce": Op(1, False, Side.ALL, Side.ROOT),
    "barrier": Op(None, False, Side.ALL, Side.ALL, None),
    "send": Op(1, False, Side.ALL, Side.NOBODY),
    "recv": Op(1, False, Side.NOBODY, Side.ALL),
}


REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")


def elements(shapes: Sequence[Sequence[int]] | None) -> int | None:
    """Counts the elements. Only 64 dimensions count, so that no file can make this take long."""
    return sum(math.prod(shape[:64]) for shape in shapes) if shapes else None


def bus_factor(op: str, group_size: int) -> float | None:
    factor = OPS[op].bus_factor
    return factor and factor * (1 - OPS[op].per_peer / group_size)


IS_MESSAGE = pl.col("op").is_in(["send", "recv"])
DIRECTION = pl.when(IS_MESSAGE).then("op")  # null for a collective


def where(holds: Callable[[Op], Any]) -> pl.Expr:
    return pl.col("op").is_in([name for name, op in OPS.items() if holds(op)])


def _on_side(side_of: Callable[[Op], Side]) -> pl.Expr:
    is_root = pl.col("rank").eq_missing(pl.col("root"))
    return where(lambda op: side_of(op) is Side.ALL) | (
        where(lambda op: side_of(op) is Side.ROOT) & is_root
    )


ENDS_TOGETHER = where(lambda op: op.sources is op.destinations is Side.ALL)
IS_SOURCE = _on_side(lambda op: op.sources)
IS_DESTINATION = _on_side(lambda op: op.destinations)
BUS_FACTOR = pl.col("op").replace_strict(
    {name: op.bus_factor for name, op in OPS.items()}, default=None, return_dtype=pl.Float64
) * pl.when(where(lambda op: op.per_peer)).then(1 - 1 / pl.col("group_size")).otherwise(1)
