"""Parses the text of `ncclras`, from NCCL 2.24 on. It names only the ranks that stand out."""

import re
from collections.abc import Callable

from commlens.errors import InputError
from commlens.tables.ras import Cohort, Communicator, Member, RasStatus

_N = r"(\d{1,18})"
_ON_A_NODE = r"(?: -- GPU (\d{1,4})[^-]*? managed by process (\d{1,10}) on node (\S{1,255}))?"
_RANK = re.compile(rf"\bRank {_N}(?: (.+?))??{_ON_A_NODE}(?: -- \[.*)?$")
_LAUNCHED = re.compile(rf"ha(?:s|ve) (?:launched up to operation {_N}|not launched any operations)")


def parse_text(text: str) -> list[RasStatus]:
    parser = _TextParser()
    for line in text.splitlines():
        parser.take(" ".join(line[:1000].split()))
    if not parser.is_whole:
        raise InputError("it is RAS output that ends before its warnings, so it is truncated")
    return parser.statuses


class _TextParser:
    """Follows the sections of the text. A line of ranks belongs to the heading above it."""

    def __init__(self) -> None:
        self.statuses: list[RasStatus] = []
        self.is_whole = False
        self._status = RasStatus()
        self._sizes: dict[int, int] = {}  # of the communicators in each group of the summary
        self._is_in_summary = False
        self._communicator = Communicator("")
        self._counts: dict[int, Cohort] = {}
        self._cohort = Cohort(0)
        rules: dict[str, Callable[..., None]] = {
            r"Job summary$": self._job_summary,
            r"Communicators\.\.\.": self._communicators,
            rf"(?:^| ){_N} \d+ \d+ [\d-]+ {_N} \d+ [A-Z]+ [A-Z,]+$": self._group,
            rf"(?:^| )\d+ \d+ (?:\d+ \d+ )?{_N}$": self._totals,
            r"Warnings$": self._warnings,
            rf"Missing communicator data from {_N} job process": self._unresponsive,
            rf"{_N} job process(?:es are| is) considered dead": self._dead,
            r"Process (\d{1,10}) on node (\S{1,255}) managing GPUs? (\d{1,4})": self._process,
            rf"#{_N}-\d+ \((\w{{1,16}})\) [A-Z]+$": self._heading,
            rf"Missing communicator data from {_N} rank": self._missing,
            r"The missing ranks?: ([\d,]+)": self._listed,
            r"have different (\w+) operation counts": self._op,
            rf"{_N} ranks (ha.+|reported .+)": self._ranks,
            _RANK.pattern: self._rank,
        }
        self._rules = [(re.compile(pattern, re.ASCII), rule) for pattern, rule in rules.items()]

    def take(self, line: str) -> None:
        for pattern, rule in self._rules:
            if found := pattern.search(line):
                rule(*found.groups())
                return

    def _job_summary(self) -> None:
        self._status, self._is_in_summary, self.is_whole = RasStatus(), True, False

    def _totals(self, gpus: str) -> None:
        """The totals are the summary's last row."""
        if self._is_in_summary:
            self._status.gpus = int(gpus)

    def _communicators(self) -> None:
        self._status = self._status if self._is_in_summary else RasStatus()
        self.statuses.append(self._status)
        self._sizes, self._is_in_summary, self.is_whole = {}, False, False

    def _group(self, group: str, size: str) -> None:
        self._sizes[int(group)] = int(size)

    def _warnings(self) -> None:
        self.is_whole = bool(self.statuses)

    def _unresponsive(self, count: str) -> None:
        self._cohort = self._status.unresponsive = Cohort(int(count))

    def _dead(self, count: str) -> None:
        self._cohort = self._status.dead = Cohort(int(count))

    def _process(self, pid: str, host: str, gpu: str) -> None:
        self._cohort.members.append(Member(-1, host, int(pid), int(gpu)))

    def _heading(self, group: str, name: str) -> None:
        """A communicator has one heading among the errors, and another among the warnings."""
        known = self._status.communicators
        if not (same := [each for each in known if each.hash == name]):
            known += (same := [Communicator(name, self._sizes.get(int(group)))])
        self._communicator, self._cohort = same[0], Cohort(0)

    def _missing(self, count: str) -> None:
        self._cohort = self._communicator.missing = Cohort(int(count))

    def _listed(self, ranks: str) -> None:
        self._cohort.members += [Member(int(rank)) for rank in re.findall(r"\d{1,7}", ranks)]

    def _op(self, name: str) -> None:
        self._counts = self._communicator.launched.setdefault(name, {})

    def _ranks(self, count: str, predicate: str) -> None:
        self._cohort = Cohort(int(count))
        if launched := _LAUNCHED.match(predicate):
            self._counts[int(launched[1] or 0)] = self._cohort
        elif predicate.startswith("reported "):
            self._communicator.errors[predicate.removeprefix("reported ")] = self._cohort

    def _rank(self, rank: str, predicate: str | None, *place: str | None) -> None:
        if predicate and not predicate.startswith("--"):
            self._ranks("1", predicate)
        gpu, pid, host = place
        member = Member(int(rank), host, int(pid), int(gpu)) if pid and gpu else Member(int(rank))
        self._cohort.members.append(member)
        self._communicator.members.append(member)
