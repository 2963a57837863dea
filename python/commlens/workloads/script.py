"""What a rank is to do in a replay, and what comes of it."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

Shapes = tuple[tuple[int, ...], ...]


class Call(NamedTuple):
    """The arguments with which a rank issues one op again."""

    op: str
    group: int  # in `Script.groups`
    dtype: str
    item_bytes: int
    inputs: Shapes
    outputs: Shapes  # empty if the op is in place
    listed: bool  # it takes a tensor for each member
    input_splits: list[int] | None
    output_splits: list[int] | None
    reduce_op: str
    other: int | None  # the root or the peer
    tag: int
    region: str | None

    @property
    def buffers_bytes(self) -> list[int]:
        """Rounded up a little, so that tensors of many sizes can take turns in a few buffers."""
        sizes = (
            max(math.prod(shape) * self.item_bytes, 64) for shape in self.inputs + self.outputs
        )
        return [-(-size >> (shift := size.bit_length() - 3)) << shift for size in sizes]


class Action(NamedTuple):
    """One thing that a rank does: it runs, launches or waits for an op, or ends a step."""

    kind: str  # "run", "launch", "wait" or "step"
    gap_s: float  # that the rank spent on other things before it
    number: int = 0  # of the event
    call: Call | None = None


class Script(NamedTuple):
    """All that one rank does in a replay."""

    groups: list[tuple[str, list[int] | None]]  # a label, and the members unless it is the default
    actions: list[Action]
    bus_bytes: float
    tensor_bytes: int  # the most that any rank holds


class ReplayTimes(NamedTuple):
    """The times of one replay on one rank."""

    total_s: float
    gaps_s: float
    step_ends_s: list[float]


@dataclass(frozen=True)
class Replayed:
    """The result of `commlens replay`. docs/reference/bench.md explains the fields."""

    schema: int
    backend: str
    world_size: int
    operations: int
    steps: int
    kept_gaps: bool
    replay_s: tuple[float, ...]  # of the slowest rank
    iteration_s: float  # a step, or without steps a replay
    recorded_iteration_s: float | None
    busbw_bytes_per_s: float | None
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
