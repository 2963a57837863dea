"""Streams a torch.profiler trace, and keeps the few rows that are about communication."""

import array
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from commlens.errors import InputError
from commlens.readers.files import Tick, chunks_of, naming
from commlens.readers.foreign import Instant
from commlens.record.fields import Size
from commlens.tables import ranges

MAX_PART_BYTES = 64 * 2**20  # of one event, or of all that is before or after the events
_OPENING = re.compile(rb'"traceEvents"\s*:\s*\[|\A\s*\[')
_BETWEEN = re.compile(rb"\}\s*,\s*\{")
_LOOK_BACK_BYTES, _TRIES = 2**15, 3
_KEPT = ("c10d::", "commlens::", "gloo:", "mpi:", "nccl", "record_param_comms", "ProfilerStep#")
_RANGES = (ranges.OPTIMIZER, ranges.LOADER, *ranges.FORWARD)
_BACKWARD = "autograd::engine::evaluate_function"
_LAUNCH = re.compile(r"(cuda|cu|hip)(Ext|Module)*Launch")

Microseconds = Annotated[float, msgspec.Meta(ge=-4e15, le=4e15)]


class Row(msgspec.Struct, gc=False):
    name: str = ""
    cat: str = ""
    ts: Microseconds | str = 0
    dur: Microseconds | str | None = None
    pid: int | str = 0
    tid: int | str = 0
    args: msgspec.Raw = msgspec.Raw(b"{}")


class GroupInfo(msgspec.Struct):
    pg_name: str = ""
    pg_desc: str | None = None
    pg_size: Size | None = None
    ranks: list[Size] | str | None = None


class _Distributed(msgspec.Struct):
    rank: Size | None = None
    world_size: Size | None = None
    pg_config: list[GroupInfo] = []


class Document(msgspec.Struct):
    rows: list[Row] | None = msgspec.field(default=None, name="traceEvents")
    job: _Distributed = msgspec.field(default_factory=_Distributed, name="distributedInfo")
    base_ns: Instant = msgspec.field(default=0, name="baseTimeNanoseconds")
    host_name: str = ""
    ended_steps: int | None = msgspec.field(default=None, name="commlensEndedSteps")


class _Correlated(msgspec.Struct, gc=False):
    correlation: int | None = None


@dataclass(slots=True)
class Span:
    name: str
    thread: int | str
    start_us: float
    end_us: float
    args: dict[str, Any]


@dataclass
class Trace:
    path: Path
    document: Document = field(default_factory=Document)
    pid: int | str | None = None
    spans: list[Span] = field(default_factory=list)  # on the host
    kernels: list[Span] = field(default_factory=list)  # NCCL's
    ranges: list[Span] = field(default_factory=list)  # those of torch's that tell the steps
    backward_us: "array.array[float]" = field(default_factory=lambda: array.array("d"))
    launches: dict[int | None, tuple[int | str, float]] = field(default_factory=dict)
    compute_us: "array.array[float]" = field(default_factory=lambda: array.array("d"))  # in pairs

    def ns(self, time_us: float) -> int:
        """A float can't hold nanoseconds since 1970, so the whole part is taken first."""
        whole = int(time_us)
        return min(
            max(self.document.base_ns + whole * 1000 + round((time_us - whole) * 1000), 0), 2**62
        )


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
    trace.spans.sort(key=lambda span: (span.start_us, -span.end_us))
    return trace


def _batches(trace: Trace, chunks: Iterator[bytes]) -> Iterator[list[Row]]:
    """Sets the trace's `document` at the end."""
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
            rows, rest = _split(rest)
            yield rows
        due = 2 * len(rest)  # so that what can't be split is not tried for every chunk
    whole = (opening or b"") + rest
    if opening is not None and not opening.strip(b"[ \t\r\n"):
        whole = b'{"traceEvents": %b}' % whole  # the oldest traces are a bare list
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
    """`text` starts between two rows. If it parses up to some place, so is that."""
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
    kept = {name for name in names if name.startswith(_KEPT) or "ncclKernel" in name[:24]}
    kept |= {name for name in names if "ncclDevKernel" in name[:24]}
    launches = set(filter(_LAUNCH.match, names))
    named = {name for name in names if name.startswith(_RANGES)}
    backward = {name for name in names if name.startswith(_BACKWARD)}
    wanted = kept | launches | named | backward
    for row in [row for row in rows if row.name in wanted or row.cat in ("kernel", "Kernel")]:
        if isinstance(row.ts, str) or row.dur is None or isinstance(row.dur, str):
            continue
        on_gpu, end_us = row.cat in ("kernel", "Kernel"), row.ts + max(row.dur, 0)
        if row.name in launches:
            trace.launches[_CORRELATED.decode(row.args).correlation] = row.tid, row.ts
        elif row.name in backward:
            trace.backward_us.append(row.ts)
        elif row.name in named:
            if row.cat != "gpu_user_annotation":
                trace.ranges.append(Span(row.name, row.tid, row.ts, end_us, {}))
        elif row.name not in kept:
            trace.compute_us.extend((row.ts, end_us))
        elif row.cat != "gpu_user_annotation":
            span = Span(row.name, row.tid, row.ts, end_us, _ARGS.decode(row.args) or {})
            (trace.kernels if on_gpu else trace.spans).append(span)
            trace.pid = trace.pid if on_gpu else row.pid
