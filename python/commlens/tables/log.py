"""What a job's log says of how it timed out."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Timeout:
    """An op that a rank gave up on. Gloo's lines say far less of it than NCCL's."""

    rank: int
    op: str | None
    waited_s: float | None
    seq: int | None = None
    elements: tuple[int, int] | None = None  # that went in and came out
    group: str | None = None  # as torch names it
    label: str | None = None
    group_rank: int | None = None
    site: str | None = None


@dataclass(frozen=True)
class Counts:
    """The last ops of a group that a rank had launched and finished."""

    rank: int
    group: str | None
    launched: int
    finished: int


@dataclass
class Log:
    world_size: int = 0  # at least
    size_is_stated: bool = False
    timeouts: list[Timeout] = field(default_factory=list)
    counts: list[Counts] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)  # by rank, its own exception or signal
    cut_off: set[int] = field(default_factory=set)  # ranks that a peer closed its connection to
    named_absent: set[int] = field(default_factory=set)  # by a monitored barrier
    size_error: tuple[int | None, str] | None = None  # the rank that Gloo aborted, and the sizes
