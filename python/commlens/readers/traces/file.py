"""Streams a torch.profiler trace, and keeps the few rows that are about communication."""

import array
import contextlib
import enum
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from commlens.backends import BACKENDS
from commlens.errors import InputError
from commlens.readers.common import NAMES_REMEMBERED, Instant, keyword_of
from commlens.readers.files import check_containers, chunks_of, naming
from commlens.readers.progress import Tick
from commlens.readers.traces import marks
from commlens.readers.traces.kernels import function_of, kind_of, looks_like_communication
from commlens.record.fields import Int64, Size
from commlens.tables import ranges

# Bounds the memory for one event, or for all that is before or after the events.
MAX_PART_BYTES = 64 * 2**20
_CHUNK_BYTES = 2**18  # with its rows it stays in a core's cache, and needs no count of containers
_OPENING = re.compile(rb'"traceEvents"\s*:\s*\[|\A\s*\[')
_BETWEEN = re.compile(rb"\}\s*,\s*\{")
# A chunk is split between two rows near its end. What looks like such a place may lie inside a row,
# so a few are tried.
_LOOK_BACK_BYTES, _TRIES = 2**13, 3
# A backend's own rows are named as in "gloo:all_reduce". Those of a GPU backend's variants
# and of its library begin with its name too.
HOST_ROWS = tuple(f"{backend.name}:" for backend in BACKENDS if not backend.on_gpu)
_GPU_ROWS = tuple(backend.name for backend in BACKENDS if backend.on_gpu)
_KEPT = ("c10d::", "commlens::", "record_param_comms", "ProfilerStep#", *HOST_ROWS, *_GPU_ROWS)
# The rows of another accelerator's backend, such as "hccl:all_reduce", whose traits aren't known.
_OTHER_ROWS = re.compile(r"([a-z]{1,8}cl|ucc|flagcx):[a-z_]")
_RANGES = (ranges.OPTIMIZER, ranges.LOADER, *ranges.FORWARD)
_BACKWARD = "autograd::engine::evaluate_function"
_LAUNCH = re.compile(r"(cuda|cu|hip)(Ext|Module|Graph)*Launch")
_LIBRARY_OP = re.compile(r"(symm_mem|_C_custom_ar|sgl_kernel|aiter)::|(vllm|sglang)::.*all_reduce")

Microseconds = Annotated[float, msgspec.Meta(ge=-4e15, le=4e15)]
_Args = TypeVar("_Args")


class _Times(NamedTuple):
    starts_us: list[Microseconds]
    lengths_us: list[Microseconds]


class Row(msgspec.Struct, gc=False):
    """One entry of `traceEvents`. Its arguments are decoded only if the row is kept."""

    name: str = ""
    cat: str = ""
    ts: Microseconds | str | None = None
    dur: Microseconds | str | None = None
    pid: int | str = 0
    tid: int | str = 0
    args: msgspec.Raw = msgspec.Raw(b"{}")


class GroupInfo(msgspec.Struct):
    """A process group as `distributedInfo` lists it."""

    pg_name: str = ""
    pg_desc: str | None = None
    pg_size: Size | None = None
    ranks: list[Size] | str | None = None


class _Distributed(msgspec.Struct):
    rank: Size | None = None
    world_size: Size | None = None
    pg_config: list[GroupInfo] = []


class Document(msgspec.Struct):
    """The top level of a trace's JSON."""

    rows: list[Row] | None = msgspec.field(default=None, name="traceEvents")
    job: _Distributed = msgspec.field(default_factory=_Distributed, name="distributedInfo")
    base_ns: Instant = msgspec.field(default=0, name="baseTimeNanoseconds")
    host_name: str = ""
    record_shapes: int | str = 0
    ended_steps: int | None = msgspec.field(default=None, name="commlensEndedSteps")


class _Correlated(msgspec.Struct, gc=False):
    correlation: Int64 | None = None
    stream: Int64 | str | None = None


class Span(msgspec.Struct, gc=False):
    """A row that was kept, with its arguments decoded."""

    name: str
    thread: int | str
    start_us: float
    end_us: float
    args: dict[str, Any]


class Launch(msgspec.Struct, gc=False):
    """The host's call that launched a kernel, or a CUDA graph."""

    thread: int | str
    start_us: float
    of_graph: bool


@dataclass
class Trace:
    """What is kept of one trace file once it has been streamed."""

    path: Path
    document: Document = field(default_factory=Document)
    pid: int | str | None = None
    spans: list[Span] = field(default_factory=list)  # on the host
    kernels: list[Span] = field(default_factory=list)  # those that communicate
    # The ops that launch other libraries' communication kernels, by their external id.
    library_ops: dict[str, Span] = field(default_factory=dict)
    ranges: list[Span] = field(default_factory=list)  # those of torch's that tell the steps
    passes: list[Span] = field(default_factory=list)  # an inference engine's marks
    # The start and the end of each of autograd's nodes.
    backward_us: "array.array[float]" = field(default_factory=lambda: array.array("d"))
    launches: dict[int | None, Launch] = field(default_factory=dict)  # by correlation
    # The start, the end, the correlation and the stream of each other kernel; -1 for no stream.
    compute: "array.array[float]" = field(default_factory=lambda: array.array("d"))
    look_alikes: Counter[str] = field(default_factory=Counter)  # among those, by name
    unreadable: int = 0  # rows that we would have used, had they a start and a duration

    @property
    def compute_table(self) -> NDArray[np.float64]:
        """`compute`, with a row for each kernel."""
        return np.frombuffer(self.compute).reshape(-1, 4)

    @staticmethod
    def correlation_of(kernel: Span) -> int:
        """What ties a kernel to its launch, or 0."""
        correlation = kernel.args.get("correlation")
        return correlation if isinstance(correlation, int) and 0 < correlation < 2**62 else 0

    def ns(self, time_us: float) -> int:
        """A float can't hold nanoseconds since 1970, so the whole part is taken first."""
        whole = int(time_us)
        time_ns = self.document.base_ns + whole * 1000 + round((time_us - whole) * 1000)
        return 0 if time_ns < 0 else time_ns if time_ns < 2**62 else 2**62


_ROWS, _CORRELATED = msgspec.json.Decoder(list[Row]), msgspec.json.Decoder(list[_Correlated])
_ARGS = msgspec.json.Decoder(list[dict[str, Any] | None])


def read_trace(path: Path, tick: Tick) -> Trace:
    trace = Trace(path)
    with naming(path):
        try:
            for rows in _batches(trace, chunks_of(path, tick, _CHUNK_BYTES)):
                _keep(trace, rows)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            cause = "it is truncated" if "truncated" in str(error) else f"its JSON is bad ({error})"
            raise InputError(cause) from error
        if str(trace.pid).startswith("[TP"):
            raise InputError(
                "it is SGLang's merge of all ranks; give each rank's own trace instead"
            )
    trace.spans.sort(key=lambda span: (span.start_us, -span.end_us))
    return trace


def _batches(trace: Trace, chunks: Iterator[bytes]) -> Iterator[list[Row]]:
    """Yields the rows a chunk at a time, and sets the trace's `document` at the end."""
    opening, rest, due = None, b"", 0
    for chunk in chunks:
        rest += chunk
        if len(rest) > MAX_PART_BYTES:
            with contextlib.suppress(msgspec.ValidationError):
                _check_syntax((opening or b"") + rest)
            raise InputError(f"a part of it is past the limit of {MAX_PART_BYTES // 2**20} MiB")
        if len(rest) < due:
            continue
        if opening is None and (found := _OPENING.search(rest)):
            opening, rest = rest[: found.end()], rest[found.end() :]
        if opening is not None:
            check_containers(rest, b"[{")
            rows, rest = _split(rest)
            yield rows
        due = 2 * len(rest)  # so that what can't be split is not tried for every chunk
    whole = (opening or b"") + rest
    if opening is not None and not opening.strip(b"[ \t\r\n"):
        whole = b'{"traceEvents": %b}' % whole  # the oldest traces are a bare list
    check_containers(whole, b"[{")
    trace.document = msgspec.json.decode(whole, type=Document)
    if trace.document.rows is None:
        raise InputError("it has no traceEvents")
    yield trace.document.rows
    trace.document.rows = None


def _check_syntax(start: bytes) -> None:
    try:
        msgspec.json.decode(start, type=msgspec.Raw)
    except msgspec.DecodeError as error:
        if "truncated" not in str(error):
            raise


def _split(text: bytes) -> tuple[list[Row], bytes]:
    """Decodes the whole rows at the start of `text`, and returns them with the rest."""
    places = list(_BETWEEN.finditer(text, max(len(text) - _LOOK_BACK_BYTES, 0)))
    places = places or list(_BETWEEN.finditer(text))
    for place in places[:: -max(len(places) // _TRIES, 1)]:
        try:
            rows = _ROWS.decode(b"".join([b"[", memoryview(text)[: place.start() + 1], b"]"]))
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            continue
        return rows, text[place.end() - 1 :]
    return [], text


class _Role(enum.IntEnum):
    """What a row is kept for."""

    LAUNCH = enum.auto()
    BACKWARD = enum.auto()
    RANGE = enum.auto()
    PASS = enum.auto()
    COMPUTE = enum.auto()
    LOOK_ALIKE = enum.auto()  # it counts as compute, though its name suggests communication
    KERNEL = enum.auto()
    LIBRARY_OP = enum.auto()
    SPAN = enum.auto()


_MISSED = (_Role.PASS, _Role.COMPUTE, _Role.LOOK_ALIKE, _Role.KERNEL, _Role.SPAN)  # if unreadable


@functools.lru_cache(maxsize=NAMES_REMEMBERED)
def _role_of(name: str, category: str) -> _Role | None:
    if keyword_of(category) == "kernel":
        if kind_of(name):
            return _Role.KERNEL
        return _Role.LOOK_ALIKE if looks_like_communication(name) else _Role.COMPUTE
    if category == "gpu_user_annotation":
        return None
    tests = {
        _Role.LAUNCH: _LAUNCH.match(name),
        _Role.BACKWARD: name.startswith(_BACKWARD),
        _Role.RANGE: name.startswith(_RANGES),
        _Role.PASS: name.startswith(marks.PREFIXES) and marks.kind_of_pass(name),
        _Role.LIBRARY_OP: _LIBRARY_OP.match(name),
        _Role.SPAN: name.startswith(_KEPT) or _OTHER_ROWS.match(name),
    }
    return next((role for role, applies in tests.items() if applies), None)


def _keep(trace: Trace, rows: list[Row]) -> None:
    by_role: dict[_Role, list[Row]] = defaultdict(list)
    for row in rows:
        if role := _role_of(row.name, row.cat):
            by_role[role].append(row)
    for role, own in by_role.items():
        timed, starts_us, ends_us = _timed(own)
        trace.unreadable += (len(own) - len(timed)) * (role in _MISSED)
        if timed:
            _keep_as(role, trace, timed, starts_us, ends_us)


def _keep_as(
    role: _Role, trace: Trace, rows: list[Row], starts_us: list[float], ends_us: list[float]
) -> None:
    def arguments(decoder: msgspec.json.Decoder[list[_Args]]) -> list[_Args]:
        return decoder.decode(b"[%b]" % b",".join([row.args for row in rows]))

    def spans(args: Iterable[dict[str, Any] | None]) -> list[Span]:
        columns = zip(rows, starts_us, ends_us, args, strict=False)
        return [Span(row.name, row.tid, start, end, own or {}) for row, start, end, own in columns]

    match role:
        case _Role.LAUNCH:
            for row, start_us, args in zip(rows, starts_us, arguments(_CORRELATED), strict=True):
                trace.launches[args.correlation] = Launch(row.tid, start_us, "Graph" in row.name)
            trace.pid = trace.pid or rows[0].pid  # with graphs, the host may have no other row
        case _Role.BACKWARD:
            trace.backward_us.extend(itertools.chain(*zip(starts_us, ends_us, strict=True)))
        case _Role.RANGE:
            trace.ranges += spans(itertools.repeat(None))
        case _Role.PASS:
            trace.passes += spans(itertools.repeat(None))
            trace.pid = rows[-1].pid
        case _Role.COMPUTE | _Role.LOOK_ALIKE:
            decoded = arguments(_CORRELATED)
            correlations = [each.correlation or 0 for each in decoded]
            streams = [each.stream if isinstance(each.stream, int) else -1 for each in decoded]
            table = np.array([starts_us, ends_us, correlations, streams], np.float64)
            trace.compute.frombytes(table.T.tobytes())
            if role is _Role.LOOK_ALIKE:
                trace.look_alikes.update(function_of(row.name) for row in rows)
        case _Role.KERNEL:
            trace.kernels += spans(arguments(_ARGS))
        case _Role.LIBRARY_OP:
            for span in spans(arguments(_ARGS)):
                trace.library_ops[str(span.args.get("External id"))] = span
        case _Role.SPAN:
            trace.spans += spans(arguments(_ARGS))
            trace.pid = rows[-1].pid


def _timed(rows: list[Row]) -> tuple[list[Row], list[float], list[float]]:
    """Returns the rows that have a start and a duration, with their starts and their ends."""
    try:
        starts_us, lengths_us = _times_of(rows)
    except msgspec.ValidationError:
        rows = list(filter(_has_times, rows))
        starts_us, lengths_us = _times_of(rows)
    pairs = zip(starts_us, lengths_us, strict=True)
    return rows, starts_us, [start + length if length > 0 else start for start, length in pairs]


def _times_of(rows: list[Row]) -> _Times:
    """Some converters write numbers as text."""
    times = [row.ts for row in rows], [row.dur for row in rows]
    return msgspec.convert(times, _Times, strict=False)


def _has_times(row: Row) -> bool:
    try:
        _times_of([row])
    except msgspec.ValidationError:
        return False
    return True
