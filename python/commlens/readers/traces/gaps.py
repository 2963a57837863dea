"""What traces leave unknown, and what would fix that in the next profile."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from commlens.readers.common import LISTED, NAME_CHARACTERS, UNKNOWN_OP, about_unknown_ops
from commlens.readers.traces.events import TraceEvent, TraceEvents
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

    @classmethod
    def of(cls, trace: Trace, events: TraceEvents) -> "Gaps":
        shaped = any("Input Dims" in span.args for span in trace.spans)
        calls = sum(span.name.startswith("c10d::") for span in trace.spans)
        return cls(
            early=len(events.early_kernels),
            unreadable=trace.unreadable,
            look_alikes=trace.look_alikes,
            unread_calls=0 if events.rows else calls,
            has_shapes=shaped or str(trace.document.record_shapes) == "1",
            has_kernels=bool(trace.kernels or trace.compute),
        )


class GapCounts:
    """Counts the events of which something is unknown, as they pass by."""

    def __init__(self) -> None:
        self._sizeless, self._untimed = Counter[bool](), Counter[bool]()  # by if a setting helps
        self._groupless = Counter[bool]()  # by `is_direct`
        self._backends, self._ops = Counter[str](), Counter[str | None]()  # the unknown ones
        self._matched_by_order = 0

    def count(self, gaps: Gaps, events: Iterable[TraceEvent]) -> Iterator[TraceEvent]:
        """Takes the events of one trace, and yields them unchanged."""
        for event in events:
            if event.size_bytes is None:
                self._sizeless[not (event.is_direct or gaps.has_shapes)] += 1
            if event.group_id is None:
                self._groupless[event.is_direct] += 1
            if event.op == UNKNOWN_OP:
                self._ops[event.variant] += 1
            if event.is_undescribed and event.origin == "trace" and event.seq is not None:
                self._matched_by_order += 1
            if not event.is_direct and event.device is None:
                self._backends[event.backend] += 1
            elif not event.is_direct and event.timing == "launch" and event.device != "cpu":
                self._untimed[not gaps.has_kernels] += 1
            yield event

    def describe(self, gaps: Sequence[Gaps], ranks: int) -> Iterator[str]:
        yield from _left_out(gaps)
        yield from self._unknown()
        if ranks > 1:
            yield from self._unmatched()

    def _unknown(self) -> Iterator[str]:
        if count := self._sizeless[True]:
            yield (
                f"The size of {plural(count, 'event')} is unknown: profile with record_shapes=True"
            )
        if count := self._sizeless[False]:
            yield f"The traces don't give the size of {plural(count, 'event')}"
        if count := self._untimed[True]:
            yield f"The traces have no kernel for {plural(count, 'op')}: add ProfilerActivity.CUDA"
        for backend, count in self._backends.most_common(LISTED):
            yield f"{plural(count, 'op')} ran on {backend}, whose kernels commlens doesn't know"
        yield from about_unknown_ops(self._ops)

    def _unmatched(self) -> Iterator[str]:
        if count := self._matched_by_order:
            yield (
                f"{plural(count, 'kernel')} name no group, and were matched across ranks by their "
                "order"
            )
        if count := self._groupless[False]:
            yield (
                f"The traces don't say which group {plural(count, 'event')} ran on, so those can't "
                "be matched across ranks. With commlens imported, and record_shapes=True, they do"
            )
        if count := self._groupless[True]:
            yield (
                f"{plural(count, 'kernel')} that torch.distributed did not launch name no group, "
                "and are not matched: that needs all ranks' traces, with the same kernels in one "
                "order"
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
