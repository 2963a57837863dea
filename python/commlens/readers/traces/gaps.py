"""What traces leave unknown, and what would fix that in the next profile."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from commlens.readers.common import LISTED, NAME_CHARACTERS, EventBuilder, about_unknown_ops
from commlens.readers.traces.events import TraceEvents
from commlens.readers.traces.file import Trace
from commlens.wording import plural


@dataclass(frozen=True)
class Gaps:
    """What one trace lacks, or holds in a form that could not be read."""

    early: int  # kernels that were launched before the profile began
    unreadable: int
    look_alikes: Counter[str]
    unread_calls: int  # of torch.distributed, where none has a row of a known backend
    has_shapes: bool
    has_kernels: bool
    from_c10d: Sequence[EventBuilder]  # the other ops are kernels that something else launched
    direct: Sequence[EventBuilder]
    undescribed: Sequence[EventBuilder]  # kernels without the metadata that newer traces have

    @classmethod
    def of(cls, trace: Trace, events: TraceEvents) -> "Gaps":
        ops = list(zip(events.builders, events.rows, strict=True))
        shaped = any("Input Dims" in span.args for span in trace.spans)
        return cls(
            early=len(events.early_kernels),
            unreadable=trace.unreadable,
            look_alikes=trace.look_alikes,
            unread_calls=0 if ops else sum(span.name.startswith("c10d::") for span in trace.spans),
            has_shapes=shaped or str(trace.document.record_shapes) == "1",
            has_kernels=bool(trace.kernels or trace.compute),
            from_c10d=[event for event, op in ops if not op.is_direct],
            direct=[event for event, op in ops if op.is_direct],
            undescribed=[event for event, op in ops if op.kernels and not op.described],
        )


def describe_gaps(gaps: Sequence[Gaps], ranks: int) -> Iterator[str]:
    yield from _left_out(gaps)
    yield from _unknown(gaps)
    if ranks == 1:
        return
    guessed = [event for each in gaps for event in each.undescribed if event.origin == "trace"]
    if count := sum(event.seq is not None for event in guessed):
        yield (
            f"{plural(count, 'kernel')} name no group, and were matched across ranks by their order"
        )
    if count := sum(event.group_id is None for each in gaps for event in each.from_c10d):
        yield (
            f"The traces don't say which group {plural(count, 'event')} ran on, so those can't be "
            "matched across ranks. With commlens imported, and record_shapes=True, they do"
        )
    if count := sum(event.group_id is None for each in gaps for event in each.direct):
        yield (
            f"{plural(count, 'kernel')} that torch.distributed did not launch name no group, and "
            "are not matched: that needs all ranks' traces, with the same kernels in one order"
        )


def _left_out(gaps: Sequence[Gaps]) -> Iterator[str]:
    if count := sum(each.early for each in gaps):
        yield (
            f"{plural(count, 'communication kernel')} launched before the profile began "
            f"{'is' if count == 1 else 'are'} left out, and not counted as ops"
        )
    if count := sum(each.unreadable for each in gaps):
        yield f"{plural(count, 'row')} left out, since a time or a duration is not a number"
    if count := sum(each.unread_calls for each in gaps):
        yield f"{plural(count, 'call')} of torch.distributed left out: the backend is not known"
    if look_alikes := sum((each.look_alikes for each in gaps), Counter()):
        names = ", ".join(name[:NAME_CHARACTERS] for name, _ in look_alikes.most_common(LISTED))
        yield (
            f"{plural(look_alikes.total(), 'kernel')} counted as compute may be communication, by "
            f"the name: {names}{', ...' * (len(look_alikes) > LISTED)}"
        )


def _unknown(gaps: Sequence[Gaps]) -> Iterator[str]:
    sizeless, untimed = Counter[bool](), Counter[bool]()  # by whether a setting would help
    unknown = Counter[str]()
    for each in gaps:
        sizeless[not each.has_shapes] += sum(event.size_bytes is None for event in each.from_c10d)
        sizeless[False] += sum(event.size_bytes is None for event in each.direct)
        untimed[not each.has_kernels] += sum(
            event.timing == "launch" and event.device not in ("cpu", None)
            for event in each.from_c10d
        )
        unknown.update(event.backend for event in each.from_c10d if event.device is None)
    if count := sizeless[True]:
        yield f"The size of {plural(count, 'event')} is unknown: profile with record_shapes=True"
    if count := sizeless[False]:
        yield f"The traces don't give the size of {plural(count, 'event')}"
    if count := untimed[True]:
        yield f"The traces have no kernel for {plural(count, 'op')}: add ProfilerActivity.CUDA"
    for backend, count in unknown.most_common(LISTED):
        yield f"{plural(count, 'op')} ran on {backend}, whose kernels commlens doesn't know"
    yield from about_unknown_ops(
        event for each in gaps for event in (*each.from_c10d, *each.direct)
    )
