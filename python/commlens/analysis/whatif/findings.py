"""What the model says of a job. docs/reference/report.md describes each field."""

from dataclasses import dataclass

from commlens.analysis.arrays import Floats, Integers
from commlens.analysis.causes.explanation import Cause


@dataclass(frozen=True)
class BudgetPart:
    """Some of a mean rank's mean step."""

    part: str
    group: str | None
    time_s: float
    share: float
    dimension: str | None  # the group's label, or one name for unnamed groups that do the same


@dataclass(frozen=True)
class StageBudget:
    """The budget of a mean rank of one pipeline stage."""

    stage: int
    ranks: tuple[int, ...]
    budget: tuple[BudgetPart, ...]


@dataclass(frozen=True)
class Budget:
    """Where a step's time goes. It has no parts if no step is on record in full."""

    parts: tuple[BudgetPart, ...] = ()
    stages: tuple[StageBudget, ...] = ()
    pipeline: str | None = None  # as in "2 microbatches on 2 stages"
    splits_waits: bool = True  # not if `communication` may include waiting for ranks without record


@dataclass(frozen=True)
class WhatIfChange:
    """The mean step with one change alone."""

    change: str
    step_s: float


@dataclass(frozen=True)
class WhatIf:
    """The mean step with all the changes that the user asked about."""

    step_s: float
    changes: tuple[WhatIfChange, ...]


@dataclass(frozen=True)
class StepKind:
    """One kind of round of a job that doesn't train. Its times are without idle time."""

    name: str
    count: int
    p50_s: float
    p90_s: float
    p99_s: float
    communication_share: float | None  # in which a mean rank is blocked
    straggler: int | None
    straggler_delay_s: float | None  # per step


@dataclass(frozen=True)
class DataLoading:
    """What a data loader that is slow on every rank costs a step."""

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
    gain_s: float  # what the mean step gains once those before it are fixed
    cost_s: float  # what it gains if only this is fixed
    cost_once_others_mended_s: float
    expected_step_s: float | None
    op: str
    group: str | None
    site: str | None
    is_upper_bound: bool = False  # the record can't show that all of the cost can be saved
    title: str = ""  # the kind, as people call it
    bottleneck: str = ""  # what is wrong, in a few words
    summary: str = ""  # what is wrong and what it costs, beginning with the title
    explanation: str | None = None  # the causes, in a sentence
    message: str = ""  # those two together
    advice: str = ""  # empty where no fix is known
    advice_name: str | None = None  # of its row in the table of advice
    advice_gain_s: float | None = None  # the part of `gain_s` that following it gains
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
    mean_work_s: Floats  # by rank, its part of `mean_step_s`
    mean_step_s: float
    role: Integers
    stage: Integers


@dataclass(frozen=True)
class Verdict:
    """All that the simulation says of a job."""

    slowdowns: tuple[Slowdown, ...] = ()  # in the order in which to fix them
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
    budget: Budget = Budget()
    microbatches: int | None = None  # of a pipeline
    grows: bool = False  # a slowdown is that the steps grow steadily
    what_if: WhatIf | None = None
    step_kinds: tuple[StepKind, ...] = ()
