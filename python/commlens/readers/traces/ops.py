"""Gathers the rows of a trace that are about one op: up to four on the host, and its kernels."""

import bisect
from collections import defaultdict, deque
from dataclasses import dataclass, field

import msgspec

from commlens.backends import backend_of, known_backend
from commlens.readers.common import UNKNOWN_OP, op_of
from commlens.readers.traces.file import HOST_ROWS, Launch, Span, Trace
from commlens.readers.traces.kernels import KernelKind, kind_of

# How many waiting calls a backend's row is tried against. Gloo has two threads by default, so only
# the oldest few can overtake each other.
_OVERTAKING = 4


@dataclass(eq=False)
class Rows:
    """All rows of a trace that are about one op."""

    first: Span  # the outermost
    dispatcher: Span | None = None  # c10d::
    ours: Span | None = None
    metadata: Span | None = None  # record_param_comms
    backend: list[Span] = field(default_factory=list)  # the backend's own, such as gloo:send
    kernels: list[Span] = field(default_factory=list)

    def add(self, span: Span) -> None:
        if span.name.startswith("c10d::"):
            self.dispatcher = self.dispatcher or span
        elif span.name.startswith("commlens::"):
            self.ours = self.ours or span
        elif span.name == "record_param_comms":
            self.metadata = self.metadata or span
        else:
            self.backend.append(span)

    @property
    def op(self) -> str | None:
        """What the caller asked for: Gloo's own row calls a reduce-scatter an all-reduce."""
        for span in (self.ours, self.dispatcher, *self.backend[:1]):
            if span and (op := op_of(span.name.partition(" [")[0])):
                return op
        for span in self.described:
            if op := op_of(str(span.args["Collective name"])):
                return op
        if kind := self.kind:
            return kind.op
        ends_batch = all(span.name.endswith(":coalesced") for span in self.backend)
        return None if ends_batch else UNKNOWN_OP

    @property
    def is_direct(self) -> bool:
        """It is a kernel that a graph or another library launched, and not c10d."""
        return bool(self.kernels) and self.first.name == self.kernels[0].name

    @property
    def kind(self) -> KernelKind | None:
        return kind_of(self.kernels[0].name) if self.kernels else None

    @property
    def described(self) -> list[Span]:
        spans = (self.metadata, *self.kernels)
        return [span for span in spans if span and "Collective name" in span.args]


def gather_rows(trace: Trace) -> tuple[list[Rows], list[Span]]:
    """Returns the ops in the order of their launch, and the kernels from before the profile."""
    by_thread: dict[int | str, list[Rows]] = defaultdict(list)
    for span in trace.spans:
        if span.name.startswith(("ProfilerStep#", *HOST_ROWS)):
            continue
        ops = by_thread[span.thread]
        inside = bool(ops) and span.start_us < ops[-1].first.end_us
        if inside and ops[-1].first.name.startswith("commlens::"):  # which can outlast its call
            inside = not span.name.startswith(("commlens::", "c10d::"))
        if not inside:
            ops.append(Rows(span))
        ops[-1].add(span)
    launched = sorted((op for ops in by_thread.values() for op in ops), key=_start_us)
    launched += _attach_host_rows(trace, launched)
    early = []
    first = min((each for each in trace.launches if each is not None), default=0)
    for kernel in _attach_kernels(trace, by_thread):
        correlation = kernel.args.get("correlation")
        if isinstance(correlation, int) and 0 < correlation < first and "Seq" not in kernel.args:
            early.append(kernel)
        else:
            launch = _launch_of(trace, kernel)
            start_us = min(launch.start_us, kernel.start_us) if launch else kernel.start_us
            launched.append(
                Rows(msgspec.structs.replace(kernel, start_us=start_us), kernels=[kernel])
            )
    ran = [op for op in launched if op.op and (op.ours or op.backend or op.kernels or op.metadata)]
    return sorted(ran, key=_start_us), early


def _launch_of(trace: Trace, kernel: Span) -> Launch | None:
    correlation = kernel.args.get("correlation")
    return trace.launches.get(correlation) if isinstance(correlation, int) else None


def _start_us(op: Rows) -> float:
    return op.first.start_us


def _attach_host_rows(trace: Trace, launched: list[Rows]) -> list[Rows]:
    """Gloo and MPI run an op on a thread of their own, in order. Returns rows that have no call."""
    calls = deque(op for op in launched if op.dispatcher or op.ours)
    open_calls: dict[str | None, deque[Rows]] = defaultdict(deque)
    latest, orphans = None, []
    for span in trace.spans:
        if not span.name.startswith(HOST_ROWS):
            continue
        while calls and calls[0].first.start_us <= span.start_us:
            latest = calls.popleft()
            is_renamed = (
                latest.op == "reduce_scatter" and backend_of(span.name).reduce_scatter_is_all_reduce
            )
            if not latest.backend and "monitored" not in latest.first.name:
                open_calls["all_reduce" if is_renamed else latest.op].append(latest)
        if queue := open_calls[op_of(span.name)]:
            _take_fitting(queue, span).add(span)
        elif latest and (latest.ours or latest.op == "reduce_scatter"):
            latest.add(span)  # one of several that the backend made of it
        else:
            orphans.append(Rows(span, backend=[span]))
    return orphans


def _take_fitting(queue: deque[Rows], span: Span) -> Rows:
    """Two threads can start their ops in either order, so shapes decide among the oldest."""
    shapes = span.args.get("Input Dims")
    for _, op in zip(range(_OVERTAKING), queue, strict=False):
        arguments = op.dispatcher and op.dispatcher.args.get("Input Dims")
        if shapes and isinstance(arguments, list) and shapes in arguments:
            queue.remove(op)
            return op
    return queue.popleft()


def _attach_kernels(trace: Trace, by_thread: dict[int | str, list[Rows]]) -> list[Span]:
    """A kernel belongs to the op during which it was launched. Returns those that have none."""
    starts_us = {thread: list(map(_start_us, ops)) for thread, ops in by_thread.items()}
    by_id = {
        str(span.args.get("External id")): op
        for ops in by_thread.values()
        for op in ops
        for span in (op.metadata, *op.backend)
        if span and "External id" in span.args
    }
    orphans = []
    for kernel in sorted(trace.kernels, key=lambda kernel: kernel.start_us):
        launch, kind = _launch_of(trace, kernel), kind_of(kernel.name)
        owners = []
        if launch and not launch.of_graph:
            ops = by_thread.get(launch.thread, [])
            count = bisect.bisect(starts_us.get(launch.thread, []), launch.start_us)
            if count and launch.start_us <= ops[count - 1].first.end_us:
                count -= 1
                owners = [ops[count]] if ops[count].op else []
            # A batch's ops are launched together, after the last of them.
            if not owners and kind and known_backend(kind.backend):
                while count and _awaits_kernel(ops[count - 1]):
                    count -= 1
                    owners.append(ops[count])
        elif "Collective name" in kernel.args:
            owners = list(filter(None, [by_id.get(str(kernel.args.get("External id")))]))
        for op in owners:
            op.kernels.append(kernel)
        if not owners:
            orphans.append(kernel)
    return orphans


def _awaits_kernel(op: Rows) -> bool:
    on_host = any(span.name.startswith(HOST_ROWS) for span in op.backend)
    return bool(op.op) and not op.kernels and not on_host
