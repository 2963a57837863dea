"""What the readers of other tools' files share: torch's names, and an event under construction."""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import msgspec
import polars as pl

from commlens.record.fields import Int64
from commlens.tables.job import Advice
from commlens.tables.ops import elements
from commlens.tables.schemas import CALL_SCHEMA, LAUNCH_SCHEMA, frame_of
from commlens.wording import plural

Shapes = list[list[Int64]]
Instant = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

# By a name in lower case and without underscores. The first that it contains counts.
_OPS = {
    "barrier": "barrier",
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "scatter": "scatter",
    "gather": "gather",
    "reduce": "reduce",
    "sendrecv": "send_recv",  # NCCL's kernel, for whatever is made of messages
    "send": "send",
    "recv": "recv",
}
# torch's name, its size, and what ScalarType and C++ call it.
_DTYPES: tuple[tuple[Any, ...], ...] = (
    ("float32", 4, "float"),
    ("float64", 8, "double"),
    ("float16", 2, "half", "c10::half"),
    ("bfloat16", 2, "c10::bfloat16"),
    ("uint8", 1, "byte", "unsigned char"),
    ("int8", 1, "char", "signed char"),
    ("int16", 2, "short", "short int"),
    ("int32", 4, "int"),
    ("int64", 8, "long", "long int"),
    ("uint16", 2, "short unsigned int"),
    ("uint32", 4, "unsigned int"),
    ("uint64", 8, "long unsigned int"),
    ("bool", 1),
    ("complex64", 8, "complexfloat", "c10::complex<float>"),
    ("complex128", 16, "complexdouble", "c10::complex<double>"),
    *(
        (f"float8_{kind}", 1, f"c10::float8_{kind}")
        for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")
    ),
)
_DTYPE_OF: dict[str, str] = {alias: row[0] for row in _DTYPES for alias in (row[0], *row[2:])}
ITEM_BYTES: dict[str, int] = {row[0]: row[1] for row in _DTYPES}
UNKNOWN_OP = "unknown"
UNKNOWN_SPLITS: list[int] = []
NO_RANK = "it doesn't say which rank it belongs to; put rank-N into its name"
# A warning lists this many names, and cuts each to this length, since a kernel's can fill a screen.
LISTED, NAME_CHARACTERS = 3, 80
NAMES_REMEMBERED = (
    4096  # a job has some hundreds of names for its ops and kernels, which all repeat
)
# For what commlens itself recorded, be it read from a record or from an export.
RECORDER_ADVICE = Advice(
    buffer_setting="COMMLENS_BUFFER_MB",
    timing_gpu_ops="NCCL is timed unless COMMLENS_DEVICE_TIMING=0, and --nccl-plugin also times "
    "replayed graphs and ops that nobody waits for",
)


class EventBuilder(msgspec.Struct, kw_only=True, gc=False):
    """One event, whose fields a reader fills in as it learns them.

    The fields are those of `LAUNCH_SCHEMA` and `CALL_SCHEMA`. `frames_of` makes the tables.
    """

    op: str
    backend: str
    launch_ns: Instant
    variant: str | None = None
    origin: str = "trace"
    rank: Int64 = 0
    device: str | None = None
    group_id: str | None = None
    group: str | None = None
    group_size: Int64 | None = None
    seq: Int64 | None = None
    seq_aligned: bool = True
    peer: Int64 | None = None
    tag: Int64 | None = None
    root: Int64 | None = None
    reduce_op: str | None = None
    dtype: str | None = None
    input_shapes: Shapes | None = None
    output_shapes: Shapes | None = None
    input_splits: list[Int64] | None = None
    output_splits: list[Int64] | None = None
    size_bytes: Int64 | None = msgspec.field(default=None, name="bytes")
    stream: Int64 | None = None
    ready_ns: Instant | None = None
    hidden_ns: Instant | None = None
    start_ns: Instant | None = None
    end_ns: Instant | None = None
    blocked_start_ns: Instant | None = None
    blocked_end_ns: Instant | None = None
    timing: str = "launch"
    status: str = "ok"
    error: str | None = None
    async_op: bool | None = None
    future_taken: bool = False
    dispatching: bool = False
    site: str | None = None
    stack_id: Int64 | None = None
    user_site: str | None = None
    purpose: str | None = None
    thread: str | None = None
    where: str | None = None
    region: str | None = None
    step: Int64 | None = None
    algorithm: str | None = None
    protocol: str | None = None

    @property
    def is_message(self) -> bool:
        return self.op in ("send", "recv")

    def measure(self) -> None:
        """Sets the bytes of the whole array, as far as the shapes and the group's size tell."""
        given, taken = elements(self.input_shapes), elements(self.output_shapes)
        ranks = self.group_size
        whole = {
            "all_gather": taken or (given and ranks and given * ranks),
            "reduce_scatter": given or (taken and ranks and taken * ranks),
            "all_to_all": given if taken is None else max(given or 0, taken),
            "gather": given and ranks and given * ranks,
            "scatter": taken and ranks and taken * ranks,
        }.get(self.op, taken if given is None else given)
        item_bytes = ITEM_BYTES.get(self.dtype or "")
        if self.op == "barrier":
            self.size_bytes, self.dtype, self.input_shapes, self.output_shapes = 0, None, [], []
        elif whole is not None and item_bytes and 0 <= whole < 2**58:
            self.size_bytes = whole * item_bytes


@functools.lru_cache(maxsize=NAMES_REMEMBERED)
def op_of(name: str) -> str | None:
    """Finds our name of an op in any of torch's, NCCL's or a kernel's names for it."""
    plain = name.lower().replace("_", "")
    return next((op for part, op in _OPS.items() if part in plain), None)


def keyword_of(text: str) -> str:
    """Returns the name of a backend, op or category as torch writes it, if it was retyped."""
    return unicodedata.normalize("NFKC", text).strip(" .").lower()


def dtype_of(names: Iterable[Any]) -> str | None:
    """Returns the dtype that these names have in common. Other arguments' types are ignored."""
    known = {_DTYPE_OF.get(name.lower()) for name in names if isinstance(name, str)} - {None}
    return "mixed" if len(known) > 1 else next(iter(known), None)


def numbers_in(listed: str | Sequence[int] | None) -> tuple[list[int], bool]:
    """Returns the numbers of a list that may be text, and False if torch has cut it short."""
    if not isinstance(listed, str):
        return list(listed or ()), listed is not None
    return [int(number) for number in re.findall(r"\d{1,15}", listed)], "..." not in listed


def runs_of(ranks: Sequence[int]) -> tuple[range, ...]:
    """Packs ranks as `Tables.members` has them: in one range if they are evenly spaced."""
    if len(ranks) > 1 and ranks[1] > ranks[0]:
        run = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
        if len(run) == len(ranks) and list(run) == list(ranks):
            return (run,)
    return tuple(range(rank, rank + 1) for rank in ranks)


def about_unknown_ops(unknown: Counter[str | None]) -> Iterator[str]:
    """Takes the `variant` of the events whose op is `UNKNOWN_OP`, and yields a warning if any."""
    if unknown:
        names = ", ".join(str(name)[:NAME_CHARACTERS] for name, _ in unknown.most_common(LISTED))
        yield f"The op of {plural(unknown.total(), 'event')} is not recognised: {names}"


def keyed_frame(builders: list[EventBuilder]) -> pl.DataFrame:
    """A row for each event, with a `key` that is the same for all events of one call."""
    events = frame_of(builders, pl.Schema(LAUNCH_SCHEMA | CALL_SCHEMA))
    events = events.with_columns(where=pl.coalesce("where", pl.col("site").str.replace(".*/", "")))
    return events.with_columns(key=pl.struct(pl.col(*CALL_SCHEMA).hash()).hash())


def frames_of(by_rank: dict[int, list[EventBuilder]]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Makes a table of launches and one of calls, from each rank's events in their order."""
    events = keyed_frame(list(itertools.chain.from_iterable(by_rank.values())))
    processes = [rank for rank, own in by_rank.items() for _ in own]
    events = events.with_columns(process=pl.Series(processes, dtype=pl.Int64))
    calls = events.unique("key", maintain_order=True).with_columns(
        call=pl.int_range(pl.len(), dtype=pl.Int64)
    )
    launches = events.drop("call").join(
        calls.select("key", "call"), on="key", maintain_order="left"
    )
    number = pl.int_range(pl.len(), dtype=pl.Int64).over("process")
    return launches.with_columns(number=number).select(*LAUNCH_SCHEMA), calls.select(*CALL_SCHEMA)
