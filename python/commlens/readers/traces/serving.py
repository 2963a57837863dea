"""Makes steps of the forward passes that an inference engine has marked.

An engine's host runs a whole pass ahead of its GPU, and replays a graph in one call. So a step has
the times of the kernels that its mark launched, and not those of the mark.
"""

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from commlens.readers.traces.file import Trace
from commlens.readers.traces.marks import kind_of_pass
from commlens.readers.traces.phases import launched_us

# A scheduler takes a few milliseconds between two passes. All ranks resting for longer than this,
# and than a pass, had no request.
_LEAST_IDLE_NS = 10_000_000


class Pass(NamedTuple):
    """One rank's forward pass."""

    kind: str
    launch_ns: int  # when its host began it
    start_ns: int  # these two on the GPU, if there is one
    end_ns: int


class Step(NamedTuple):
    """A pass with the number that all ranks give it. It lasts until the next, or idle time."""

    number: int
    launch_ns: int
    start_ns: int
    end_ns: int


def passes_of(trace: Trace) -> list[Pass]:
    """A trace that also trains has none, since its steps are the trainer's."""
    if not trace.passes or trace.backward_us:
        return []
    own = [(k.start_us, k.end_us, trace.correlation_of(k)) for k in trace.kernels]
    kernels_us = np.concatenate([trace.compute_table[:, :3], np.array(own).reshape(-1, 3)])
    launches_us = launched_us(trace, kernels_us[:, 2]) if trace.launches else kernels_us[:, 0]
    order = launches_us.argsort()
    launches_us, kernels_us = launches_us[order], kernels_us[order]
    passes, covered_us = [], -np.inf
    for mark in sorted(trace.passes, key=lambda mark: (mark.start_us, -mark.end_us)):
        first, last = launches_us.searchsorted([mark.start_us, mark.end_us])
        if mark.end_us <= covered_us or (first == last and len(kernels_us)):
            continue  # it lies within another, or ran nothing
        covered_us, launched = mark.end_us, kernels_us[first:last]
        times_us = (
            (launched[:, 0].min(), launched[:, 1].max())
            if len(launched)
            else (mark.start_us, mark.end_us)
        )
        kind = kind_of_pass(mark.name) or ""
        passes.append(Pass(kind, *map(trace.ns, (mark.start_us, *times_us))))
    return passes


def number_passes(
    by_rank: Mapping[int, Sequence[Sequence[Pass]]],
) -> tuple[dict[int, list[list[Step]]], dict[int, str]]:
    """Takes the passes of each trace of each rank. Returns their steps, and each step's kind.

    A number is left out for the time before the first step, and for each spell of idle time.
    """
    flat = {rank: [each for own in traces for each in own] for rank, traces in by_rank.items()}
    longest = max(flat.values(), key=len)
    firsts = {rank: _first_place(own, longest) for rank, own in flat.items()}
    kinds: dict[int, str] = {}
    goes_on: dict[int, bool] = defaultdict(bool)  # by place: some rank ran the next pass at once
    for rank, traces in by_rank.items():
        place = firsts[rank]
        for own in traces:
            for one, following in zip(own, [*own[1:], None], strict=False):
                kinds.setdefault(place, one.kind)
                goes_on[place] |= following is not None and not _is_idle_between(one, following)
                place += 1
    numbers = np.cumsum([1, *(2 - goes_on[place] for place in range(len(kinds)))]).tolist()

    steps: dict[int, list[list[Step]]] = defaultdict(list)
    for rank, traces in by_rank.items():
        place = firsts[rank]
        for own in traces:
            steps[rank].append([])
            for one, following in zip(own, [*own[1:], None], strict=False):
                end_ns = following.start_ns if following and goes_on[place] else one.end_ns
                step = Step(numbers[place], one.launch_ns, one.start_ns, max(end_ns, one.start_ns))
                steps[rank][-1].append(step)
                place += 1
    return steps, {numbers[place]: kind for place, kind in kinds.items()}


def step_at(steps: Sequence[Step], launch_ns: int) -> int:
    """What is launched outside the steps gets the number that was left out there."""
    index = bisect.bisect(steps, launch_ns, key=lambda step: step.launch_ns) - 1
    if index < 0:
        return steps[0].number - 1
    step = steps[index]
    is_followed = index + 1 < len(steps) and steps[index + 1].number == step.number + 1
    return step.number + (not is_followed and launch_ns > step.end_ns)


def _first_place(own: Sequence[Pass], longest: Sequence[Pass]) -> int:
    """An engine starts all ranks' profilers in one pass. If one has fewer, the clocks tell."""
    if len(own) in (0, len(longest)):
        return 0
    return min(range(len(longest)), key=lambda place: abs(longest[place].end_ns - own[0].end_ns))


def _is_idle_between(one: Pass, following: Pass) -> bool:
    shorter_ns = min(each.end_ns - each.start_ns for each in (one, following))
    return following.start_ns - one.end_ns > max(shorter_ns, _LEAST_IDLE_NS)
