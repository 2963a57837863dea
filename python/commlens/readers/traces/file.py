"""Streams a torch.profiler trace, and keeps the few rows that are about communication."""

import array
import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from commlens.backends import BACKENDS
from commlens.errors import InputError
from commlens.readers.common import Instant, keyword_of
from commlens.readers.files import check_containers, chunks_of, naming
from commlens.readers.progress import Tick
from commlens.readers.traces import marks
from commlens.readers.traces.kernels import function_of, kind_of, looks_like_communication
from commlens.record.fields import Int64, Size
from commlens.tables import ranges

# Bounds the memory for one event, or for all that is before or after the events.
MAX_PART_BYTES = 64 * 2**20
_OPENING = re.compile(rb'"traceEvents"\s*:\s*\[|\A\s*\[')
_BETWEEN = re.compile(rb"\}\s*,\s*\{")
# A chunk is split between two rows near its end. What looks like such a place may lie inside a row,
# so a few are tried.
_LOOK_BACK_BYTES, _TRIES = 2**15, 3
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
_TIMES = tuple[Microseconds, Microseconds]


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


_ROWS, _CORRELATED = msgspec.json.Decoder(list[Row]), msgspec.json.Decoder(_Correlated)
_ARGS = msgspec.json.Decoder(dict[str, Any] | None)


def read_trace(path: Path, tick: Tick) -> Trace:
    trace = Trace(path)
    with naming(path):
        try:
            for rows in _batches(trace, chunks_of(path, tick)):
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


def _keep(trace: Trace, rows: list[Row]) -> None:
    names = {row.name for row in rows}
    on_gpu = {each for each in {row.cat for row in rows} if keyword_of(each) == "kernel"}
    kernels = {row.name for row in rows if row.cat in on_gpu}
    communicating = set(filter(kind_of, kernels))
    look_alikes = set(filter(looks_like_communication, kernels - communicating))
    kept = {name for name in names if name.startswith(_KEPT) or _OTHER_ROWS.match(name)}
    passes = {
        name for name in names if name.startswith(marks.PREFIXES) and marks.kind_of_pass(name)
    }
    launches, of_library = (set(filter(each.match, names)) for each in (_LAUNCH, _LIBRARY_OP))
    named = {name for name in names if name.startswith(_RANGES)}
    backward = {name for name in names if name.startswith(_BACKWARD)}
    wanted = kernels | kept | launches | of_library | named | backward | passes
    for row in [row for row in rows if row.name in wanted and row.cat != "gpu_user_annotation"]:
        if (times := _times_of(row)) is None:
            trace.unreadable += row.name in kept or row.name in kernels or row.name in passes
            continue
        start_us, end_us = times
        if row.name in launches:
            launch = Launch(row.tid, start_us, "Graph" in row.name)
            trace.launches[_CORRELATED.decode(row.args).correlation] = launch
            trace.pid = trace.pid or row.pid  # with graphs, the host may have no other row
        elif row.name in backward:
            trace.backward_us.extend(times)
        elif row.name in named:
            trace.ranges.append(Span(row.name, row.tid, start_us, end_us, {}))
        elif row.name in passes:
            trace.passes.append(Span(row.name, row.tid, start_us, end_us, {}))
            trace.pid = row.pid
        elif row.cat in on_gpu and row.name not in communicating:
            args = _CORRELATED.decode(row.args)
            stream = args.stream if isinstance(args.stream, int) else -1
            trace.compute.extend((start_us, end_us, args.correlation or 0, stream))
            if row.name in look_alikes:
                trace.look_alikes[function_of(row.name)] += 1
        else:
            span = Span(row.name, row.tid, start_us, end_us, _ARGS.decode(row.args) or {})
            if row.cat in on_gpu:
                trace.kernels.append(span)
            elif row.name in of_library:
                trace.library_ops[str(span.args.get("External id"))] = span
            elif row.name in kept:
                trace.spans.append(span)
                trace.pid = row.pid


def _times_of(row: Row) -> tuple[float, float] | None:
    """Some converters write numbers as text."""
    start_us, length_us = row.ts, row.dur
    if not (isinstance(start_us, float) and isinstance(length_us, float)):
        try:
            start_us, length_us = msgspec.convert((start_us, length_us), _TIMES, strict=False)
        except msgspec.ValidationError:
            return None
    return start_us, start_us + length_us if length_us > 0 else start_us
