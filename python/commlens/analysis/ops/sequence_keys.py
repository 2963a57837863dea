"""Says which events are numbered together, and so can be matched by their numbers.

A sequence is a group's collectives, or its messages of one tag from one rank to another. Its key is
a hash plus the sender, so that a recv from any source gets its key once the source is known.
"""

from typing import TypeVar

import polars as pl

from commlens.analysis.arrays import Integers
from commlens.tables.ops import IS_MESSAGE

_Column = TypeVar("_Column", pl.Expr, Integers)
_SENDS = pl.col("op") == "send"


def _key(receiver: pl.Expr, tag: pl.Expr, sender: pl.Expr) -> pl.Expr:
    hashed = pl.struct(group=pl.col("group_id"), receiver=receiver, tag=tag).hash()
    return (hashed // 4).cast(pl.Int64) + (sender.clip(-1, 2**32) + 1).fill_null(0)


SEQUENCE_KEY = _key(
    receiver=pl.when(IS_MESSAGE).then(pl.when(_SENDS).then("peer").otherwise("rank")),
    tag=pl.col("tag"),
    sender=pl.when(IS_MESSAGE).then(pl.when(_SENDS).then("rank").otherwise("peer")),
)
"""The key of a call."""


def with_source(key: _Column, source: _Column) -> _Column:
    """The key of a recv from any source, given its call's."""
    return key + source + 1
