"""Parses the exceptions that ranks died of. Gloo, which has no watchdog, times out in that way."""

import re

from commlens.readers.common import op_of
from commlens.readers.files import rank_in_name
from commlens.readers.logs.facts import Alarm, CutOff, Facts, NamedAbsent, user_site
from commlens.readers.logs.lines import QUOTED_CHARACTERS, Handlers, Line, rank_prefix
from commlens.readers.terminal_text import COLOUR
from commlens.tables.log import Failure, Mismatch, Timeout

_EXCEPTION = rf"\[rank\d+\]: ?(?:{COLOUR})*[A-Za-z0-9_.]*(?:Error|Exception|StopIteration)"
_RAISED = re.compile(r"\[rank(\d{1,7})\]: ?([\w.]{1,200}(?:: .*|\s*$))")
_FRAME = re.compile(r'File "([^"]+)", line (\d{1,9}), in (\S+)')
_GLOO_WAIT = re.compile(r"Timed out waiting (\d{1,15})ms for (?:send|recv) operation")
_GLOO_SIZES = re.compile(r"op\.nbytes\. (\d{1,20}) vs (\d{1,20})")
_ABSENT = re.compile(r"Ranks? ([\d, ]{1,2000}) $")
# Slurm's --label, Open MPI's --tag-output, and torchrun's --tee, which has the rank on its host.
_LABEL = re.compile(r"\[default(\d{1,7})\]:|\[\d+,(\d{1,7})\]<std|(?:^|\s)(\d{1,7}): ")
# These exceptions say that a peer or the store went away, or that NCCL can't reach it.
_LOST_PEER = re.compile(
    r"Connection (closed|reset|was likely closed|refused)|remote process exited|Broken pipe"
    r"|DistNetworkError|ncclRemoteError|Read error"
)
# These follow from a timeout or from the launcher's signal, or another parser reads them.
_NOT_ITS_OWN = re.compile(
    r"Timed out waiting|WorkNCCL\(|monitoredBarrier|was aborted|operation timed out"
    r"|SignalException|signal: Terminated|mismatch between collectives|is setting up NCCL"
)
# The backend and the store raise these for a fault of this rank's, and also for a peer's.
_MAY_BE_A_PEERS = re.compile(
    r"Dist(Store|Backend)Error|Socket Timeout|NCCL [eE]rror|nccl\w+Error|collective failed"
)
_GUESSED_RANKS = "Some ranks come from a launcher's prefix or a file's name, and may be local"
_NO_RANK = "Some of Gloo's timeouts don't say which rank they are of"


class ExceptionParser:
    """Adds ranks' own exceptions to the facts, and Gloo's timeouts and complaints."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.handlers: Handlers = {
            _EXCEPTION: self._raised,
            "Timed out waiting": self._gloo_timeout,
            r"op\.preamble\.length": self._gloo_sizes,
            "failed to pass monitoredBarrier": self._barrier,
            "Detected mismatch between collectives": self._fingerprints,
            r"is connected to \d+ peer ranks": self._gloo_size,
        }

    def _raised(self, line: Line) -> None:
        if not (raised := _RAISED.match(line.rest)):
            return
        rank = int(raised[1])
        if _LOST_PEER.search(line.rest):
            self._facts.add(line.moment, CutOff(rank))
        elif not _NOT_ITS_OWN.search(line.rest):
            site = user_site(frame[:2] for frame in _traceback(line, rank))
            text = f"raised {raised[2][:QUOTED_CHARACTERS].strip().rstrip('.')}"
            is_cause = not _MAY_BE_A_PEERS.search(line.rest)
            self._facts.add(line.moment, Failure(rank, text, is_cause, site=site))

    def _gloo_timeout(self, line: Line) -> None:
        if not (waited := _GLOO_WAIT.match(line.rest)):
            return
        if (rank := _rank_of(line)) is None:
            self._facts.add(line.moment, Alarm(None), doubt=_NO_RANK)
            return
        frames = _traceback(line, line.rank)
        names = [name for file, _, name in reversed(frames) if "/torch/distributed/" in file]
        op = next(filter(None, map(op_of, names)), None)
        site = user_site(frame[:2] for frame in frames)
        timeout = Timeout(rank, op, int(waited[1]) / 1e3, site=site, fails_with_peers=True)
        self._facts.add(line.moment, timeout, doubt=_GUESSED_RANKS if line.rank is None else None)

    def _gloo_sizes(self, line: Line) -> None:
        if sizes := _GLOO_SIZES.search(line.rest):
            text = f"was sent {int(sizes[1]):,} bytes where it expected {int(sizes[2]):,}"
            self._facts.add(line.moment, Mismatch(_rank_of(line), "shape", text))

    def _fingerprints(self, line: Line) -> None:
        """TORCH_DISTRIBUTED_DEBUG=DETAIL compares each collective before it runs."""
        ops = set(re.findall(r"OpType=(\w+)", line.rest))
        calls = line.rest.partition(". ")[2].partition("Collectives differ")[0]
        text = calls[: 2 * QUOTED_CHARACTERS].rstrip(". ")  # it quotes two ranks' calls
        field = "op" if len(ops) > 1 else "shape"
        self._facts.add(line.moment, Mismatch(line.rank, field, f"found that {text}"))

    def _barrier(self, line: Line) -> None:
        if absent := _ABSENT.search(line.before):
            ranks = tuple(map(int, re.findall(r"\d{1,7}", absent[1])))
            self._facts.add(line.moment, NamedAbsent(ranks))

    def _gloo_size(self, line: Line) -> None:
        """Ranks print this line in pieces, so that their numbers often run together."""
        found = re.match(
            r"is connected to (\d{1,7}) peer ranks\. [A-Za-z ]+ : (\d+)\s*$", line.rest
        )
        if found and found[1] == found[2]:
            self._facts.stated_size = max(self._facts.stated_size, int(found[1]) + 1)


def _rank_of(line: Line) -> int | None:
    if line.rank is not None:
        return line.rank
    label, folder = _LABEL.search(line.before), line.file.parent.name
    rank = int(label[label.lastindex or 0]) if label else rank_in_name(line.file)
    if rank is None and re.fullmatch(r"[0-9]{1,2}", folder):  # of torchrun's --log-dir
        rank = int(folder)
    return rank


def _traceback(line: Line, rank: int | None) -> list[tuple[str, str, str]]:
    """The file, line and function of each frame that a rank printed, the innermost first."""
    frames: list[tuple[str, str, str]] = []
    for text in line.earlier(holding="" if rank is None else f"[rank{rank}]:"):
        if rank_prefix(text) != rank:
            continue
        if "Traceback (most recent" in text:
            return frames
        if frame := _FRAME.search(text):
            frames.append((frame[1], frame[2], frame[3]))
    return []
