"""Finds the ops on which ranks disagree."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from commlens.analysis.arrays import Groups
from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.ops.all_to_all import parts_of
from commlens.tables.job import Tables
from commlens.tables.ops import IS_MESSAGE, OPS

_COMPARED = ("op", "shape", "layout", "dtype", "reduce_op", "root")  # the first to differ is named
_SIDES = ("input", "output")
_SHIFTING = ("op", "shape")  # after which a group's later ops may be paired wrongly
# These two bound the work on a job in which nearly every op differs. Only five findings are shown.
_EXAMINED = 50  # kinds of mismatch in one sequence
_MAX_HISTORIES = 32  # mismatches for which the ranks' earlier calls are read
_SHOWN_TENSORS = 4  # shapes that fit on a line; a longer list is given in bytes
_BALANCE = (pl.struct("sender", "receiver", "part").hash() % 2**32).cast(pl.Int64) * (
    pl.when(pl.col("side") == "input").then(1).otherwise(-1)
)


@dataclass(frozen=True)
class Mismatch:
    """One op to which ranks gave different arguments, or that is a different op on some."""

    field: str
    sides: dict[str, list[Row]]  # by the field's value, the smallest first
    at_fault: list[int]
    count: int = 1  # ops that differ in the same way
    suspected: bool = False  # the backend lets it pass, and the job may mean it

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.sides.values() for row in rows]

    @property
    def shifts(self) -> bool:
        """Whether a group's later ops may be paired wrongly because of it."""
        rows = self.rows
        is_only_layout = self.field == "shape" and len({row.size_bytes for row in rows}) == 1
        return self.field in _SHIFTING and not rows[0].is_message and not is_only_layout

    @property
    def lone_forward(self) -> list[int]:
        """The ranks that are in a forward pass of DDP, if at least as many others are not.

        Nothing in the job's code says that this is a collective, so it is the likely mistake.
        """
        ranks = sorted(row.rank for row in self.rows if row.purpose == "ddp_buffers")
        return ranks if 2 * len(ranks) <= len(self.rows) else []

    @classmethod
    def among(cls, field: str, values: list[tuple[str, Row]], count: int = 1) -> "Mismatch":
        sides: dict[str, list[Row]] = {}
        for value, row in values:
            sides.setdefault(value, []).append(row)
        sides = dict(sorted(sides.items(), key=lambda side: len(side[1])))
        return cls(field, sides, odd_ones([[r.rank for r in s] for s in sides.values()]), count)


def odd_ones(sides: list[list[int]]) -> list[int]:
    """All but the largest side; in a tie, all."""
    sides = sorted(sides, key=len)
    tied = len(sides) < 2 or len(sides[-1]) == len(sides[-2])
    return sorted({rank for side in (sides if tied else sides[:-1]) for rank in side})


def find_mismatches(job: Job) -> list[Mismatch]:
    """Gives the first mismatch of each kind, up to the one that desyncs its group."""
    calls = _comparable(job.tables)
    events = job.events.filter("aligned", pl.col("seq").is_not_null())
    events = events.select(
        "index", "operation", "sequence_key", "seq", "call", "rank", "message", "sends"
    )
    found = [
        *_of_collectives(job, events.filter(~pl.col("message")), calls),
        *_of_messages(job, events.filter("message"), calls),
    ]
    # An op that a rank left out also makes its later ops in that group differ.
    shifted = set()
    kept = []
    for mismatch in sorted(found, key=lambda mismatch: mismatch.rows[0].seq or 0):
        row = mismatch.rows[0]
        if row.sequence_key not in shifted:
            kept.append(mismatch)
            if mismatch.shifts:
                shifted.add(row.sequence_key)
    return kept


def call_signs(tables: Tables) -> pl.Series:
    """Calls of one operation that have the same sign can't be a mismatch, but in their splits."""
    of_message = pl.struct("bytes", "dtype", "layout").hash()
    sign = pl.when(IS_MESSAGE).then(of_message).otherwise(pl.struct(_COMPARED).hash())
    return _comparable(tables).select(sign).to_series()


def balances_of(parts: pl.DataFrame) -> pl.DataFrame:
    """By `call`. Where all agree, each part is there twice, and an operation's balances cancel."""
    return _directed(parts).group_by("call").agg(balance=_BALANCE.sum())


def _directed(parts: pl.DataFrame) -> pl.DataFrame:
    sends = pl.col("side") == "input"
    return parts.with_columns(
        pl.col("part").round().cast(pl.Int64, strict=False),
        sender=pl.when(sends).then("rank").otherwise("other"),
        receiver=pl.when(sends).then("other").otherwise("rank"),
    )


def _comparable(tables: Tables) -> pl.DataFrame:
    """Per call, a value for each of _COMPARED that must be equal on all ranks, or null."""
    calls = tables.calls
    output_ops = [name for name, op in OPS.items() if op.sized_by == "output_shapes"]
    sized = pl.col("op").is_in([name for name, op in OPS.items() if op.sized_by]) | IS_MESSAGE
    shapes = pl.when(pl.col("op").is_in(output_ops)).then("output_shapes").otherwise("input_shapes")
    has_splits = pl.col("input_splits").is_not_null() | pl.col("output_splits").is_not_null()
    uneven = (pl.col("op") == "all_to_all") & (
        has_splits | (pl.col("variant") != "alltoall_base_") | pl.col("input_shapes").is_null()
    )
    calls = calls.select(
        "op",
        "reduce_op",
        "root",
        "bytes",
        "exact_recv_size",
        dtype=pl.when(sized).then("dtype"),
        shapes=pl.when(sized).then(shapes),
        uneven=uneven.fill_null(True),
    )
    # Once for each distinct list of shapes. By elements, as ranks may hold them flat or in a list.
    distinct = Groups.of(calls["shapes"].hash().to_numpy().view(np.int64))
    sizes = [_size_of(each) for each in calls["shapes"].gather(distinct.firsts).to_list()]
    calls = calls.with_columns(
        elements=pl.Series([size[0] for size in sizes], dtype=pl.Float64).gather(distinct.ids),
        layout=pl.Series([size[1] for size in sizes], dtype=pl.String).gather(distinct.ids),
    )
    in_place = pl.col("op").is_in(["all_reduce", "broadcast", "reduce", "send", "recv"])
    return calls.with_columns(
        shape=pl.when(~pl.col("uneven")).then("elements"), layout=pl.when(in_place).then("layout")
    )


def _size_of(shapes: list[list[int]] | None) -> tuple[float | None, str | None]:
    """The elements and, of one tensor of several dimensions, how they are laid out."""
    if not shapes:
        return None, None
    elements = sum(math.prod(map(float, shape)) for shape in shapes)
    extents = [extent for extent in shapes[0] if extent != 1]
    return elements, str(extents) if len(shapes) == 1 and len(extents) > 1 else None


def _of_collectives(job: Job, events: pl.DataFrame, calls: pl.DataFrame) -> Iterator[Mismatch]:
    signs = calls.select(pl.struct(_COMPARED).hash()).to_series()
    events = events.with_columns(sign=signs.gather(events["call"]))
    suspects = (
        events.group_by("operation")
        .agg(low=pl.col("sign").min(), high=pl.col("sign").max())
        .filter(pl.col("low") != pl.col("high"))
    )
    some = events.join(suspects, on="operation", how="semi")
    some = some.hstack(calls.select(_COMPARED)[some["call"]])
    differing = pl.coalesce(
        pl.when(pl.col(name).drop_nulls().n_unique() > 1).then(pl.lit(name)) for name in _COMPARED
    )
    commonest = pl.col("sign").mode().min()
    ops = (
        some.group_by("sequence_key", "seq")
        .agg("index", name=differing, odd=pl.col("rank").filter(pl.col("sign") != commonest).min())
        .drop_nulls("name")
        .sort("seq")
        .group_by("sequence_key", "name", "odd", maintain_order=True)
        .agg(pl.col("index").first(), count=pl.len())
        .filter(pl.int_range(pl.len()).over("sequence_key") < _EXAMINED)
    )
    budget = iter(range(1, _MAX_HISTORIES))
    for name, indexes, count in ops.select("name", "index", "count").rows():
        members = job.events[sorted(indexes)]
        theirs = calls[members["call"]].to_dicts()
        field = "shape" if name == "layout" else name
        # Ranks that agree are shown alike, also if one of them holds its tensor flat.
        texts = {call[name]: _text(field, call) for call in theirs}
        values = [
            (texts[call[name]], row)
            for call, row in zip(theirs, job.rows(members), strict=True)
            if call[name] is not None
        ]
        mismatch = Mismatch.among(field, values, 1 if field in _SHIFTING else count)
        at_fault = None
        if field != "op" and next(budget, None):
            at_fault = _who_changed(job, calls[name], mismatch)
        yield dataclasses.replace(mismatch, at_fault=at_fault or _odd_without_history(mismatch))
    yield from _of_splits(job, events, calls)


def _who_changed(job: Job, values: pl.Series, mismatch: Mismatch) -> list[int] | None:
    """All but the side that has the value that its call has always had. `values` is by call."""
    unchanged = []
    for side in mismatch.sides.values():
        row = side[-1]
        own = job.events.filter(
            pl.col("seq") <= row.seq, rank=row.rank, sequence_key=pl.lit(row.sequence_key, pl.Int64)
        )
        keys = job.call_keys["key"].gather(own["call"])
        history = values.gather(own["call"]).filter(keys == keys[-1])
        if len(history) > 2 and history.n_unique() == 1:
            unchanged.append(side)
    if len(unchanged) != 1:
        return None
    return sorted(
        row.rank for side in mismatch.sides.values() if side is not unchanged[0] for row in side
    )


def _odd_without_history(mismatch: Mismatch) -> list[int]:
    """Of different ops, neither is the wrong one, unless it is a lone forward pass or barrier."""
    if mismatch.field == "op" and mismatch.lone_forward:
        return mismatch.lone_forward
    few = mismatch.rows[0]
    # Other inputs than a record with stacks may just not show the history that there was.
    if mismatch.field != "op" or few.op == "barrier" or few.thread is None:
        return mismatch.at_fault
    return sorted(row.rank for row in mismatch.rows)


def _text(field: str, call: dict[str, Any]) -> str:
    if field != "shape":
        return f"rank {call['root']}" if field == "root" else str(call[field])
    shapes = call["shapes"]
    if not shapes or len(shapes) > _SHOWN_TENSORS:
        return f"{call['bytes']:,} bytes"
    return ", ".join(map(str, shapes))


def _of_splits(job: Job, events: pl.DataFrame, calls: pl.DataFrame) -> Iterator[Mismatch]:
    """What one rank sends to another must be what that one expects."""
    events = events.filter(calls["op"].eq("all_to_all").gather(events["call"]))
    uneven = events.filter(calls["uneven"].gather(events["call"]))
    events = events.join(uneven, on="operation", how="semi")
    if events.is_empty():
        return
    parts = parts_of(job.tables, pl.col("call").is_in(events["call"].unique().implode()))
    suspects = (
        events.join(balances_of(parts), on="call")
        .group_by("sequence_key", "seq")
        .agg(pl.col("balance").sum(), "index")
        .filter(pl.col("balance") != 0, pl.col("index").list.len() > 1)
        .sort("seq")
        .filter(pl.int_range(pl.len()).over("sequence_key") < _EXAMINED)
    )
    done, parts = set(), _directed(parts).with_columns(balance=_BALANCE).sort("call")
    part_call, other, balance = (parts[name].to_numpy() for name in ("call", "other", "balance"))
    call, rank = job.events["call"].to_numpy(), job.events["rank"].to_numpy()

    def balances_among(indexes: list[int]) -> bool:
        """Most suspects merely lack some ranks, and the parts between the others agree."""
        bounds = (part_call.searchsorted(call[indexes], side) for side in ("left", "right"))
        rows = np.concatenate(list(map(np.arange, *bounds)))
        return bool(balance[rows][np.isin(other[rows], rank[indexes])].sum() == 0)

    for sequence_key, indexes in suspects.select("sequence_key", "index").rows():
        if sequence_key in done or balances_among(indexes):
            continue
        if mismatch := _compare_parts(job, job.events[sorted(indexes)], parts):
            done.add(sequence_key)
            yield mismatch


def _compare_parts(job: Job, members: pl.DataFrame, parts: pl.DataFrame) -> Mismatch | None:
    parts = parts.filter(pl.col("call").is_in(members["call"].implode()))
    sides = [parts.filter(side=side).select("sender", "receiver", "part") for side in _SIDES]
    pairs = sides[0].join(sides[1], on=["sender", "receiver"], suffix="_expected")
    wrong = (
        pairs.filter(pl.col("part") != pl.col("part_expected")).sort("sender", "receiver").rows()
    )
    if not wrong:
        return None
    faults = Counter(rank for sender, receiver, *_ in wrong for rank in {sender, receiver})
    most = max(faults.values())
    at_fault = sorted(rank for rank, count in faults.items() if count == most)
    sender, receiver, sent, expected = next(
        pair for pair in wrong if at_fault[0] in pair[:2] and (pair[0] != pair[1] or most == 1)
    )
    rows = {row.rank: row for row in job.rows(members)}
    texts = {
        f"{sent:,} bytes for rank {receiver}": [rows[sender]],
        f"room for {expected:,} bytes from rank {sender}": [rows[receiver]],
    }
    return Mismatch("splits", texts, at_fault)


def _of_messages(job: Job, events: pl.DataFrame, calls: pl.DataFrame) -> Iterator[Mismatch]:
    """Gloo and MPI let a recv have room to spare."""
    events = events.hstack(
        calls.select("bytes", "dtype", "exact_recv_size", "layout")[events["call"]]
    )
    pairs = events.filter("sends").join(events.filter(~pl.col("sends")), on="operation")
    exact = pl.col("exact_recv_size") & (pl.col("bytes") != pl.col("bytes_right"))
    misfit = (pl.col("bytes") > pl.col("bytes_right")) | exact
    field = pl.when(pl.col("dtype") != pl.col("dtype_right")).then(pl.lit("dtype"))
    crossed = (pl.col("bytes") == pl.col("bytes_right")) & (
        pl.col("layout") != pl.col("layout_right")
    )
    wrong = (
        pairs.with_columns(field=field.when(misfit | crossed).then(pl.lit("shape")), fits=~misfit)
        .drop_nulls("field")
        .sort(pl.col("fits") & (pl.col("field") == "shape"), "seq")
        .group_by("rank", "rank_right", maintain_order=True)
        .agg(pl.col("field", "fits", "index", "index_right").first(), count=pl.len())
    )
    for *_, name, fits, send, recv, count in wrong.rows():
        ends = job.events[[send, recv]]
        texts = [_text(name, call) for call in calls[ends["call"]].to_dicts()]
        if texts[0] != texts[1]:
            mismatch = Mismatch.among(name, list(zip(texts, job.rows(ends), strict=True)), count)
            yield dataclasses.replace(mismatch, suspected=name == "shape" and bool(fits))
