"""The phrases from which a scenario makes its sentences."""

from collections.abc import Sequence
from dataclasses import dataclass

from commlens.wording import hosts_text, numbers_text, ranks_text, runs_text

_LISTED_STEPS = 5  # more don't fit on a line, and are counted


@dataclass(frozen=True)
class Wording:
    """What a sentence needs to know about a slowdown and its job."""

    ranks: Sequence[int]
    hosts: Sequence[str]  # of those ranks
    whole_hosts: bool  # the ranks are all that their hosts have, and there are other hosts
    job_has_hosts: bool  # more than one
    steps: Sequence[int]
    judged: Sequence[int]  # all steps that were judged; empty if the job has no steps
    op: str  # with its purpose and its line
    size_bytes: int | None
    cause: str | None  # the kind that accounts for most of the time, if one does

    @property
    def who(self) -> str:
        """As in "rank 2 (node1)" or "ranks 8-15 (all of node1)"."""
        if not (self.job_has_hosts and self.hosts):
            return ranks_text(self.ranks)
        return f"{ranks_text(self.ranks)} ({'all of ' * self.whole_hosts}{hosts_text(self.hosts)})"

    def verb(self, one: str, many: str) -> str:
        """The form that agrees with the ranks."""
        return one if len(self.ranks) == 1 else many

    @property
    def when(self) -> str:
        """As in ", from step 14 on" or ", in 19 of 20 steps". Empty if it is in every step."""
        steps, judged = self.steps, self.judged
        if len(steps) == len(judged) != 1 or not steps:
            return ""
        if len(steps) > 1 and len(steps) == sum(steps[0] <= each <= steps[-1] for each in judged):
            if steps[-1] == judged[-1]:
                return f", from step {steps[0]} on"
            return f", in {runs_text('step', [range(steps[0], steps[-1] + 1)])}"
        if len(steps) <= _LISTED_STEPS:
            return f", in {numbers_text('step', steps)}"
        return f", in {len(steps):,} of {len(judged):,} steps"
