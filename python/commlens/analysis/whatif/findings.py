"""What the model says of a job. docs/reference/report.md describes each field."""

from dataclasses import dataclass
from typing import Literal

from commlens.analysis.arrays import Floats, Integers

CauseKind = Literal["data", "gc", "cpu_contention", "compile", "device", "code"]


@dataclass(frozen=True)
class Cause:
    """What ranks were doing in some of the time that they lost."""

    cause: CauseKind
    share: float
    site: str | None = None
    function: str | None = None
    module: str | None = None
    thread: str | None = None  # unless it is the one that runs the steps
    stack: tuple[str, ...] = ()
    text: str = ""  # all that, as in "in the data loader, in decode (data.py:88)"


@dataclass(frozen=True)
class DataLoading:
    """The time that a step waits for its data loader, on the rank where that is least."""

    time_s: float
    share: float
    site: str | None
    function: str | None
    message: str
    advice: str


@dataclass(frozen=True)
class Slowdown:
    """One thing that would speed the job up. In a job without steps, the run counts as one."""

    kind: str
    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    steps: tuple[int, ...]
    cost_s: float  # what the mean step gains if only this is fixed
    cost_once_others_mended_s: float
    expected_step_s: float | None
    op: str
    group: str | None
    site: str | None
    is_upper_bound: bool = False  # the record can't show that all of the cost can be saved
    title: str = ""  # the kind, as people call it
    summary: str = ""  # what is wrong and what it costs, beginning with the title
    explanation: str | None = None  # the causes, in a sentence
    message: str = ""  # those two together
    advice: str = ""
    user_site: str | None = None
    purpose: str | None = None
    module: str | None = None
    causes: tuple[Cause, ...] | None = None  # the largest first; None if nothing is on record


@dataclass(frozen=True)
class Straggler:
    """A rank that a slowdown names for its work."""

    rank: int
    delay_s: float  # its work beyond that of peer ranks, over the whole run
    site: str | None  # of the op that it was late for
    op: str
    group: str | None
    steps: tuple[int, ...]  # in which it was late; empty if the job has no steps
    expected_step_s: float | None  # the mean step with its slowdown fixed
    estimated: bool  # the others' blocking was not seen, but estimated
    user_site: str | None = None


@dataclass(frozen=True)
class SlowStep:
    """A step, and the rank that delayed it most."""

    step: int
    rank: int
    delay_s: float


@dataclass(frozen=True)
class SlowGroup:
    """A group, or two ends of a message, on a slow link."""

    group: str | None
    ranks: tuple[int, ...]
    op: str
    bytes: int
    transfer_s: float  # the median
    others_transfer_s: float  # the same, in peer groups
    delay_s: float  # the difference, over the whole run


@dataclass(frozen=True)
class ExcessWork:
    """Each rank's compute beyond that of its peers in each step, for the page to draw."""

    steps: Integers
    ranks: Integers
    seconds: Floats
    mean_work_s: Floats
    mean_step_s: float
    role: Integers
    stage: Integers


@dataclass(frozen=True)
class Verdict:
    """All that the simulation says of a job."""

    slowdowns: tuple[Slowdown, ...] = ()  # the costliest first
    stragglers: tuple[Straggler, ...] = ()  # the worst first
    slow_steps: tuple[SlowStep, ...] = ()
    slow_groups: tuple[SlowGroup, ...] = ()
    judged_steps: int = 0  # 0 if the records don't allow a verdict; 1 for a job without steps
    replay_error: float | None = None
    balanced_step_s: float | None = None
    best_step_s: float | None = None
    doubt: str | None = None  # why the slowdowns may not be all that there are
    excess: ExcessWork | None = None
    data_loading: DataLoading | None = None
