"""Parses the watchdogs' lines: ProcessGroupNCCL's from torch 2.1 on, and those of nccl2."""

import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple

from commlens.readers.common import op_of
from commlens.readers.logs.facts import Alarm, CutOff, Fact, Facts, TornDown, user_site
from commlens.readers.logs.lines import QUOTED_CHARACTERS, Handlers, Line
from commlens.tables.groups import DEFAULT, label_of
from commlens.tables.log import BATCH, SET_UP, Counts, Failure, Timeout

_WORK = re.compile(
    r"WorkNCCL\(SeqNum=(\d{1,18}), OpType=(\w{1,40})"
    r"(?:, NumelIn=(\d{1,20}), NumelOut=(\d{1,20}))?[^\n]{0,200}?Timeout\(ms\)=(\d{1,15})\)"
)
# "[Rank 1]" up to 2.2, then "[PG 0 Rank 1]", "[PG 0 (default_pg) Rank 1]", from 2.5
# "[PG ID 0 PG GUID 0(default_pg) Rank 1]", and from 2.14 also "[PG GUID 0(default_pg) Rank 1]".
_GROUP = re.compile(
    r"\[(?:PG (?:ID \d+ PG )?(?:GUID )?(?P<name>[\w:]{1,200}) ?"
    r"(?:\((?P<description>.{0,100}?)\) ?)?)?Rank (?P<rank>\d{1,7})\]"
)
_NCCL2_GROUP = re.compile(r"\[rank=(?P<rank>\d{1,7})\]\[name=(?P<name>[^\]]{1,200})\]")
_COUNTS = re.compile(
    r"ast enqueued (?:NCCL )?work: (-?\d{1,20}),(?: last started work: (-?\d{1,20}))?.{0,60}?"
    r"last completed (?:NCCL )?work: (-?\d{1,20})"
)
_FAILED_AT = re.compile(r"(?:work|sequence id): (\d{1,18})(?:, l| PG status: l)$")
_SIGNALLER = re.compile(r"timeout from +(?:rank (\d{1,7}) |(this local rank))")
_FRAME = re.compile(r"#\d+ \S+ from (.+):(\d{1,9})")
_GROUP_RANKS = "Some lines have only a rank within its group, taken here for the global one"
_STACK_LINES = 64  # a framework's frames come first, and the job's own are within so many


class _Speaker(NamedTuple):
    """The rank that printed a line, and the group that the line is about."""

    rank: int
    is_sure: bool  # otherwise `rank` may be only its place in the group
    group: str | None
    label: str | None
    group_rank: int | None


class WatchdogParser:
    """Adds the timeouts and counters of both NCCL backends to the facts."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.handlers: Handlers = {
            key: self._with_speaker(handle)
            for key, handle in {
                r"WorkNCCL\(": self._timeout,
                "ast enqueued": self._counts,
                "Stack trace of the failed collective:": self._stack,
                "to signal dumping|Observed flight recorder dump signal": self._alarm,
                "entire process down": self._torn_down,
                "Operation timed out after": self._nccl2_timeout,
                "Aborting process on rank": self._nccl2_abort,
                "is setting up NCCL communicator": self._set_up,
                "with exception: (?:CUDA|HIP) error": self._gpu_error,
                "with exception: NCCL error": self._nccl_error,
                "watchdog got stuck for": self._stuck,
            }.items()
        }
        self._newest: dict[int, Timeout] = {}  # by rank

    def _with_speaker(self, handle: Callable[[Line, _Speaker], None]) -> Callable[[Line], None]:
        def handle_if_known(line: Line) -> None:
            if speaker := _speaker_of(line):
                handle(line, speaker)

        return handle_if_known

    def _add(self, line: Line, speaker: _Speaker, fact: Fact) -> None:
        self._facts.add(line.moment, fact, doubt=None if speaker.is_sure else _GROUP_RANKS)

    def _add_timeout(self, line: Line, speaker: _Speaker, timeout: Timeout) -> None:
        self._newest[speaker.rank] = timeout = dataclasses.replace(
            timeout, group=speaker.group, label=speaker.label, group_rank=speaker.group_rank
        )
        self._add(line, speaker, timeout)

    def _timeout(self, line: Line, speaker: _Speaker) -> None:
        if not (work := _WORK.match(line.rest)) or not re.search(
            r"tim(ing|ed) ?out|timeout: $", line.rest[work.end() :] + line.before[-9:]
        ):
            return
        seq, name, given, taken, timeout_ms = work.groups()
        op = BATCH if name == "COALESCED" else op_of(name) or name.lower()
        elements = None if given is None else (int(given), int(taken))
        timeout = Timeout(speaker.rank, op, int(timeout_ms) / 1e3, int(seq), elements)
        self._add_timeout(line, speaker, timeout)

    def _counts(self, line: Line, speaker: _Speaker) -> None:
        if not (counts := _COUNTS.match(line.rest)):
            return
        # "None yet" is -1, which some versions print as an unsigned number.
        launched, started, finished = (
            number if 0 < number < 2**63 else 0 for number in map(int, counts.groups("0"))
        )
        rank, _, group, label, _ = speaker
        self._add(line, speaker, Counts(rank, group, label, launched, finished, started or None))
        if failed := _FAILED_AT.search(line.before):
            self._add_timeout(line, speaker, Timeout(rank, seq=int(failed[1])))
        elif signal := _SIGNALLER.search(line.before):
            self._add(line, speaker, Alarm(rank if signal[2] else int(signal[1])))

    def _stack(self, line: Line, speaker: _Speaker) -> None:
        frames = []
        for frame in map(_FRAME.search, line.later(_STACK_LINES)):
            if not frame:  # a later frame may be another rank's
                break
            frames.append((frame[1], frame[2]))
        if (timeout := self._newest.get(speaker.rank)) and (site := user_site(frames)):
            self._add(line, speaker, dataclasses.replace(timeout, site=site))

    def _alarm(self, line: Line, speaker: _Speaker) -> None:
        self._add(line, speaker, Alarm(speaker.rank if line.rest.startswith("to signal") else None))

    def _torn_down(self, line: Line, speaker: _Speaker) -> None:
        self._add(line, speaker, TornDown(speaker.rank))

    def _nccl2_timeout(self, line: Line, speaker: _Speaker) -> None:
        if waited := re.match(r"Operation timed out after (\d{1,15}) ms", line.rest):
            self._add_timeout(line, speaker, Timeout(speaker.rank, waited_s=int(waited[1]) / 1e3))

    def _nccl2_abort(self, line: Line, speaker: _Speaker) -> None:
        if "due to timeout" in line.rest:
            self._add_timeout(line, speaker, Timeout(speaker.rank))
        elif "due to error" in line.rest:
            self._add(line, speaker, CutOff(speaker.rank))

    def _set_up(self, line: Line, speaker: _Speaker) -> None:
        if "timeout" in line.rest.lower():
            waited = re.search(r"timeout after (\d{1,15})ms", line.rest)
            waited_s = int(waited[1]) / 1e3 if waited else None
            self._add(line, speaker, Timeout(speaker.rank, SET_UP, waited_s))
        else:
            self._add(line, speaker, CutOff(speaker.rank))

    def _gpu_error(self, line: Line, speaker: _Speaker) -> None:
        error = line.rest.removeprefix("with exception: ")[:QUOTED_CHARACTERS].strip()
        self._add(line, speaker, Failure(speaker.rank, f"had a {error}", is_cause=True))

    def _nccl_error(self, line: Line, speaker: _Speaker) -> None:
        """The watchdog gets NCCL's asynchronous errors, which are those of the connections."""
        self._add(line, speaker, CutOff(speaker.rank))

    def _stuck(self, line: Line, speaker: _Speaker) -> None:
        text = "had its watchdog stuck, in a CUDA call or on the GIL"
        self._add(line, speaker, Failure(speaker.rank, text, is_cause=False))


def _speaker_of(line: Line) -> _Speaker | None:
    """A line that is printed again by `terminate` has no prefix, and names its group further on."""
    own = line.before[max(line.before.rfind("]:["), 0) :]
    tags = [*_GROUP.finditer(own), *_NCCL2_GROUP.finditer(own)]
    if not tags:
        return None if line.rank is None else _Speaker(line.rank, True, None, None, None)
    group_rank = int(tags[-1]["rank"])
    named = [tag for tag in tags if tag["name"] and int(tag["rank"]) == group_rank]
    name = named[-1]["name"] if named else None
    label = name and label_of(name, named[-1].groupdict().get("description"))
    # Ranks write their prefixes apart from the rest, so a line can come after another's prefix.
    if label == DEFAULT or line.rank is None:
        return _Speaker(group_rank, label == DEFAULT, name, label, group_rank)
    return _Speaker(line.rank, True, name, label, group_rank)
