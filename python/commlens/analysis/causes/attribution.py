"""Shares an excess of time out among kinds of cause, and among the user's functions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import polars as pl

from commlens.analysis.causes.excess import Excess
from commlens.analysis.causes.probes import UNSAMPLED
from commlens.record.stacks import Frame, Stack, stack_of

CauseKind = Literal["data", "gc", "cpu_contention", "compile", "device", "code"]
LEAST_SHARE = 0.1  # of the excess. Fixing a smaller cause would hardly show in the step.
SIGMAS = 2.5  # of the samples' error, which chance exceeds once in 160
_T = TypeVar("_T")
# Which function runs while the GPU is late, or the thread has no CPU, tells nothing.
_BY_FUNCTION, _WITH_LINE = ("code", "data"), ("code", "data", "compile", "gc")


class Culprit(NamedTuple):
    """One cause of some lost time, and where it is in the job's code."""

    kind: CauseKind
    share: float
    thread: str | None
    module: str | None = None
    frame: Frame | None = None  # the line to change
    stack: Stack | None = None  # through that frame, as far in as most of the time is in one call
    by_kernels: bool = False  # they show that the GPU was busy for a `device`, and else idle


class _Part:
    """The excess of one stack. It counts for the first of the frames in `places`."""

    def __init__(
        self, kind: CauseKind, thread: str | None, stack: Stack | None, excess_s: float
    ) -> None:
        self.kind, self.thread, self.excess_s = kind, thread, excess_s
        self.stack = stack if kind in _WITH_LINE else None
        self.places = list(_candidates(self.stack)) if self.stack else []

    @property
    def frame(self) -> Frame | None:
        return self.stack.frames[self.places[0]] if self.stack else None

    @property
    def key(self) -> object:
        frame = self.frame if self.kind in _BY_FUNCTION else None
        return self.kind, self.thread, frame and (frame.short_file, frame.name)


def _candidates(stack: Stack) -> Sequence[int]:
    in_framework = [place for place, frame in enumerate(stack.frames) if frame.in_framework]
    return stack.user_frames or in_framework or [0]


def find_culprits(excess: Excess, stacks: Sequence[Stack], resolution_s: float) -> list[Culprit]:
    """The largest first, without those that chance could have made."""
    excess = excess.with_columns(part=pl.struct("kind", "thread", "stack").rank("dense") - 1)
    sums = excess.group_by("part", "kind", "thread", "stack").agg(pl.col("excess_s").sum())
    parts = [
        _Part(kind, thread, None if stack == UNSAMPLED else stacks[stack], excess_s)
        for _, kind, thread, stack, excess_s in sums.sort("part").rows()
    ]
    if (total_s := float(excess["excess_s"].sum())) <= 0:
        return []
    _roll_up(parts, LEAST_SHARE * total_s)
    members: dict[object, list[_Part]] = defaultdict(list)
    for part in parts:
        members[part.key].append(part)
    numbers = {key: number for number, key in enumerate(members)}
    cause = pl.Series([numbers[part.key] for part in parts]).gather(excess["part"])
    excess = excess.with_columns(cause=cause)

    # Samples tell when a thread comes to a function, or leaves it, only to within their period.
    visits = excess.filter(pl.col("cause").ne_missing(pl.col("cause").shift()))
    noise_s = resolution_s * np.sqrt(np.bincount(visits["cause"], visits["factor"] ** 2) / 2)
    own_s = np.bincount(excess["cause"], excess["excess_s"])
    stands_out = (own_s >= LEAST_SHARE * total_s) & (own_s >= SIGMAS * noise_s)
    total_s = max(total_s, own_s[stands_out].sum())
    culprits = []
    for number, own in enumerate(members.values()):
        if stands_out[number]:
            kind, share = own[0].kind, float(own_s[number] / total_s)
            modules = excess.filter(cause=number).group_by("module").agg(pl.col("excess_s").sum())
            module = (
                _dominant(modules.sort("module").rows(), own_s[number]) if kind == "code" else None
            )
            culprits.append(Culprit(kind, share, own[0].thread, module, *_locate(own)))
    return sorted(culprits, key=lambda culprit: -culprit.share)


def _roll_up(parts: Sequence[_Part], least_s: float) -> None:
    """A function with little excess of its own counts for its caller, the deepest first."""
    sums_s: dict[object, float] = defaultdict(float)
    by_depth = defaultdict(list)
    for part in parts:
        sums_s[part.key] += part.excess_s
        by_depth[len(part.places) * (part.kind in _BY_FUNCTION)].append(part)
    for depth in range(max(by_depth), 1, -1):
        for part in [each for each in by_depth[depth] if abs(sums_s[each.key]) < least_s]:
            sums_s[part.key] -= part.excess_s
            del part.places[0]
            sums_s[part.key] += part.excess_s
            by_depth[depth - 1].append(part)


def _locate(parts: Sequence[_Part]) -> tuple[Frame | None, Stack | None]:
    """The line with most of the excess, and the calls below it that hold over half of it."""
    total_s = sum(part.excess_s for part in parts)
    lines_s: dict[str, float] = defaultdict(float)
    for part in parts:
        if part.frame:
            lines_s[part.frame.short_site] += part.excess_s
    line = max(lines_s, key=lines_s.__getitem__, default="")
    # A collection strikes wherever memory is allocated, unless the job asks for it.
    if not line or (parts[0].kind == "gc" and lines_s[line] < total_s / 2):
        return None, None
    paths = [
        (part.stack.frames, part.places[0], part.excess_s)
        for part in parts
        if part.stack and part.frame and part.frame.short_site == line
    ]
    frames, place, _ = max(paths, key=lambda path: path[2])
    found = list(frames[place:])
    while True:
        paths = [(own, at - 1, excess_s) for own, at, excess_s in paths if at > 0]
        if (inner := _dominant([(own[at], s) for own, at, s in paths], total_s)) is None:
            return frames[place], stack_of(found)
        paths = [path for path in paths if path[0][path[1]] == inner]
        found.insert(0, inner)


def _dominant(pairs: Sequence[tuple[_T, float]], total_s: float) -> _T | None:
    sums_s: dict[_T, float] = defaultdict(float)
    for value, excess_s in pairs:
        sums_s[value] += excess_s
    most = max(sums_s, key=sums_s.__getitem__, default=None)
    return most if most is not None and sums_s[most] > total_s / 2 else None
