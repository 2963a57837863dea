"""What is the same for all events of a call, or of a process, as arrays.

A call is a line of the job that launches one op with one set of shapes, on one rank.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from commlens.analysis.arrays import Flags, Floats, Groups, Integers
from commlens.analysis.ops.all_to_all import summarise_calls
from commlens.analysis.ops.sequence_keys import SEQUENCE_KEY
from commlens.tables.groups import GIVEN_LABEL
from commlens.tables.job import Tables
from commlens.tables.ops import BUS_FACTOR, IS_DESTINATION, IS_MESSAGE, IS_SOURCE

KIND = ["op", "backend", "group", "group_size", "dtype"]
MAIN_THREAD = "MainThread"
THREAD = pl.col("thread").str.replace(r"^pt_.*", MAIN_THREAD).fill_null(MAIN_THREAD)
"""The thread that a call counts for. torch's own threads work for the main one."""


@dataclass(frozen=True)
class CallArrays:
    """The columns that the analyses need of each call. A null integer is -1."""

    rank: Integers
    peer: Integers
    bytes: Integers
    parties: Integers  # how many events make an operation
    bus_factor: Floats
    exchanged: Floats  # the bytes of an all-to-all that cross between ranks
    sent: Floats  # all of its input and its output, with the rank's own part; NaN for other ops
    received: Floats
    sends: Flags
    receives: Flags
    reduces: Flags  # as gradients are
    broadcasts: Flags
    is_source: Flags
    is_destination: Flags
    synchronizes: Flags  # its destinations can't end before its sources have started
    aligned: Flags
    async_op: Flags
    inline: Flags  # synchronous, on a GPU's default stream
    on_host: Flags
    on_side_stream: Flags  # it was called on a GPU stream other than the default one
    times_exact: Flags  # and not those at which a watchdog looked
    waits_seen: Flags  # its input shows when the caller waited
    is_engine_kernel: Flags  # an inference engine's own, which each layer runs alike
    # These only tell calls apart.
    thread: Integers  # by THREAD, so it is the same for one thread's name on all ranks
    op: Integers
    group: Integers
    sequence_key: Integers  # but for a recv from any source
    role_key: Integers  # by op and group size, which ranks of one role have in common
    kind: Integers  # by KIND
    line: Integers  # by role key and site
    transfer_key: Integers  # by role key, backend and the label that the group was given
    group_key: Integers  # the same, for all ops of such a group
    caller_key: Integers  # by purpose and module, or -1 without a purpose
    position_key: Integers  # by what marks its place in a step, but for its peer and size

    @property
    def is_message(self) -> Flags:
        return self.sends | self.receives


@dataclass(frozen=True)
class RunArrays:
    """What any window of a run needs to know of the whole."""

    calls: CallArrays
    ranks: Integers  # of the processes, in order
    clocks: Integers  # by process; the lowest rank's is 0
    has_one_queue: Flags  # by process
    has_other_worlds: Flags  # by process, whose ops there leave gaps in its events' numbers


def arrays_of(tables: Tables, parts: pl.DataFrame) -> RunArrays:
    def told_apart(*keys: str | pl.Expr) -> pl.Expr:
        return pl.struct(*keys).hash().rank("dense").cast(pl.Int64)

    # Only these follow from a call's size, of which a job may have a new one in every op.
    numbers = tables.calls.select("op", "bytes", "times_exact", call=pl.int_range(pl.len()))
    op = pl.col("op")
    # An op that moves nothing need not wait, and a part of an all-to-all can be empty.
    synchronizes = ((pl.col("bytes") > 0) | (op == "barrier")).fill_null(op != "all_to_all")
    synchronizes &= ~pl.col("has_empty_part").fill_null(op == "all_to_all")
    synchronizes &= pl.col("times_exact")
    sized = numbers.join(summarise_calls(parts), "call", "left", maintain_order="left").select(
        "exchanged",
        "sent",
        "received",
        pl.col("bytes").clip(-1, 2**62).fill_null(-1),
        synchronizes=synchronizes.fill_null(False),
    )

    calls = tables.calls.drop("bytes", pl.selectors.ends_with("_shapes", "_splits"))
    alike = Groups.of(calls.hash_rows().to_numpy().view(np.int64))
    columns = (
        calls[alike.firsts]
        .select(
            pl.col("rank", "peer").clip(-1, 2**62).fill_null(-1),
            "times_exact",
            "async_op",
            "waits_seen",
            "is_engine_kernel",
            parties=pl.when(IS_MESSAGE).then(2).otherwise("group_size").fill_null(-1),
            bus_factor=BUS_FACTOR,
            sends=op == "send",
            receives=op == "recv",
            reduces=op.is_in(["all_reduce", "reduce_scatter"]),
            broadcasts=op == "broadcast",
            is_source=IS_SOURCE,
            is_destination=IS_DESTINATION,
            aligned="seq_aligned",
            inline=~pl.col("async_op") & (pl.col("stream") == 0) & pl.col("waits_seen"),
            on_host=pl.col("device") == "cpu",
            thread=told_apart(THREAD),
            on_side_stream=(pl.col("stream") != 0) & pl.col("waits_seen"),
            op=told_apart("op"),
            group=told_apart("group_id"),
            sequence_key=SEQUENCE_KEY,
            kind=told_apart(*KIND),
            role_key=told_apart("op", "group_size"),
            line=told_apart("op", "group_size", "site"),
            transfer_key=told_apart("op", "group_size", "backend", GIVEN_LABEL),
            group_key=told_apart("group_size", "backend", GIVEN_LABEL),
            caller_key=pl.when(pl.col("purpose").is_null())
            .then(-1)
            .otherwise(told_apart("purpose", "module")),
            position_key=told_apart("op", "group_id", "site", "dtype"),
        )
        .with_columns(pl.selectors.boolean().fill_null(False))
    )
    arrays: dict[str, NDArray[Any]] = {each.name: each.to_numpy() for each in sized}
    arrays |= {each.name: each.to_numpy()[alike.ids] for each in columns}

    ranks = [process.rank for process in tables.processes]
    return RunArrays(
        CallArrays(**arrays),
        np.array(ranks, np.int64),
        np.array(tables.clocks, np.int64),
        np.array([process.has_one_queue for process in tables.processes]),
        np.array([process.elsewhere is not None for process in tables.processes]),
    )
