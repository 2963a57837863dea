"""Parses the log of a job that timed out into what it says of each rank.

The wordings are those of ProcessGroupNCCL from torch 2.1 on, of Gloo, and of torchrun's summary.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from commlens.errors import InputError
from commlens.readers.common import op_of
from commlens.readers.files import Tick, rank_in_name
from commlens.readers.logs.lines import Line, LogScanner, rank_prefix
from commlens.record.stacks import library_in
from commlens.tables.groups import label_of
from commlens.tables.log import Counts, Log, Timeout

MOST_RANKS = 2**20  # silent ranks are listed, so a garbled number must not make millions of them
_MOST_TIMEOUTS = 64  # of one rank; its first ones tell the cause, and the rest only follow
_MOST_REMEMBERED = 200_000  # distinct lines, which bounds the memory for skipping repeats

_WORK = re.compile(
    rb"WorkNCCL\(SeqNum=(\d{1,18}), OpType=(\w{1,40})"
    rb"(?:, NumelIn=(\d{1,20}), NumelOut=(\d{1,20}))?[^\n]{0,200}?Timeout\(ms\)=(\d{1,15})\)"
)
# "[Rank 1]" up to 2.2, then "[PG 0 Rank 1]", "[PG 0 (default_pg) Rank 1]", and from 2.5
# "[PG ID 0 PG GUID 0(default_pg) Rank 1]". That rank is within the group.
_GROUP = re.compile(
    rb"\[(?:PG (?:ID \d+ PG GUID )?(\w{1,64}) ?(?:\(([^\n]{0,100}?)\) ?)?)?Rank (\d{1,7})\]"
)
_COUNTS = re.compile(
    rb"ast enqueued (?:NCCL )?work: (-?\d{1,20}),[^\n]{0,60}?"
    rb"last completed (?:NCCL )?work: (-?\d{1,20})"
)
_FAILED_AT = re.compile(rb"(?:work|sequence id): (\d{1,18})(?:, l| PG status: l)$")
_GLOO_WAIT = re.compile(rb"Timed out waiting (\d{1,15})ms for (?:send|recv) operation")
_GLOO_SIZES = re.compile(rb"op\.nbytes\. (\d{1,20}) vs (\d{1,20})")
_ABSENT = re.compile(rb"Ranks? ([\d, ]{1,2000}) $")
_RAISED = re.compile(rb"\[rank\d+\]: ?([\w.]{0,100})$")
_ENDED = re.compile(rb"rank +: (\d{1,7}) \(local_rank: \d+\) *\n+[^\n]*$")
_SIZE = re.compile(rb"n[rR]anks (\d{1,7})|is connected to (\d{1,7}) peer ranks")
_FRAME = re.compile(rb'File "([^"\n]+)", line (\d+), in (\S+)')
_NCCL_FRAME = re.compile(rb"#\d+ \S+ from ([^\n]+):(\d+)")
# Slurm's --label, Open MPI's --tag-output, and torchrun's --tee, which has the rank on its host.
_LAUNCHER = re.compile(rb"(?:^|\s)(\d{1,7}): |\[\d+,(\d{1,7})\]<std|\[default(\d{1,7})\]:")
_EFFECTS = (b"Connection closed by peer", b"Connection reset by peer", b"remote process exited")
_TIMEOUTS = (b"Timed out waiting", b"WorkNCCL(", b"monitoredBarrier", b"was aborted")

_GROUP_RANKS = "Some lines have only a rank within its group, taken here for the global one"
_RESTARTS = "The log has several runs. Each rank's last is taken; cut out the one you want"
_GUESSED_RANKS = "Some ranks come from a launcher's prefix or a file's name, and may be local"
_NO_RANK = "Some of Gloo's timeouts don't say which rank they are of"
_FOLDED = "Ray folded like lines into one, so ranks may only seem silent: set RAY_DEDUP_LOGS=0"


class LogParser:
    """Collects what the lines of one or more files say, by a handler for each kind of line."""

    def __init__(self) -> None:
        self._log = Log()
        self._handlers: dict[bytes, Callable[[Line, int | None], None]] = {
            b"WorkNCCL(": self._nccl_timeout,
            b"ast enqueued": self._nccl_counts,
            b"Stack trace of the failed collective:": self._nccl_stack,
            b"entire process down": self._torn_down,
            b"Timed out waiting": self._gloo_timeout,
            b"op.preamble.length": self._gloo_sizes,
            b"failed to pass monitoredBarrier": self._barrier,
            b"Error: ": self._exception,
            b"exitcode  :": self._exit_code,
            b"anks ": self._size,
            b"is connected to": self._size,
            b"x across cluster]": self._folded,
        }
        self._scanner = LogScanner(tuple(self._handlers))
        self._seen: set[tuple[int | None, bytes, bytes]] = set()
        self._timeouts: dict[int, list[Timeout]] = {}
        self._counts: dict[tuple[int, str | None], Counts] = {}
        self._down: set[int] = set()
        self._file_rank: int | None = None
        self._notes: dict[str, None] = {}

    def read(self, path: Path, tick: Tick) -> None:
        # torchrun's --log-dir has a folder for each rank of the host.
        in_folder = int(path.parent.name) if re.fullmatch(r"\d{1,2}", path.parent.name) else None
        named = rank_in_name(path)
        self._file_rank = in_folder if named is None else named
        for line in self._scanner.lines(path, tick):
            rank = rank_prefix(line.before)
            # Without the prefix, only the rest of the line tells ranks apart.
            key = (
                rank,
                line.before[-80:] if rank is None or line.key == b"ast enqueued" else b"",
                line.rest[:160],
            )
            if line.key != b"exitcode  :" and key in self._seen:
                continue
            if len(self._seen) > _MOST_REMEMBERED:
                self._seen.clear()
            self._seen.add(key)
            self._handlers[line.key](line, rank)

    def finish(self, warnings: list[str]) -> Log:
        log = self._log
        log.timeouts = [each for _, own in sorted(self._timeouts.items()) for each in own]
        log.counts = list(self._counts.values())
        ranks = {*self._scanner.ranks, *self._timeouts, *(each.rank for each in log.counts)}
        ranks |= {*log.errors, *log.cut_off, *log.named_absent}
        if max(ranks, default=0) >= MOST_RANKS or log.world_size > MOST_RANKS:
            raise InputError(f"the log has a rank past the limit of {MOST_RANKS:,}")
        log.size_is_stated = log.world_size > max(ranks, default=0)
        log.world_size = max(log.world_size, max(ranks, default=0) + 1)
        warnings += self._notes
        return log

    def _nccl_rank(self, line: Line, rank: int | None) -> tuple[int | None, re.Match[bytes] | None]:
        """Before torch 2.2 a line has only the rank within its group."""
        group = next(reversed(list(_GROUP.finditer(line.before))), None)
        if rank is None and group:
            self._notes[_GROUP_RANKS] = None
            rank = int(group[3])
        return rank, group

    def _nccl_timeout(self, line: Line, rank: int | None) -> None:
        work = _WORK.match(line.rest)
        rank, group = self._nccl_rank(line, rank)
        if (
            not work
            or rank is None
            or not re.search(
                rb"tim(ing|ed) ?out|timeout: $", line.rest[work.end() :] + line.before[-9:]
            )
        ):
            return
        seq, name, given, taken, timeout_ms = work.groups()
        op = op_of(name.decode()) or name.decode().lower()
        own = self._timeouts.setdefault(rank, [])
        if any((each.seq, each.op) == (int(seq), op) for each in own):
            return
        if rank in self._down:
            self._restart(rank)
        elements = None if given is None else (int(given), int(taken))
        group_rank = int(group[3]) if group else None
        if len(own) < _MOST_TIMEOUTS:
            own.append(
                Timeout(rank, op, int(timeout_ms) / 1e3, int(seq), elements, group_rank=group_rank)
            )

    def _restart(self, rank: int) -> None:
        self._notes[_RESTARTS] = None
        self._down.remove(rank)
        self._timeouts[rank].clear()
        self._counts = {key: each for key, each in self._counts.items() if each.rank != rank}

    def _torn_down(self, line: Line, rank: int | None) -> None:
        if (rank := self._nccl_rank(line, rank)[0]) in self._timeouts and rank is not None:
            self._down.add(rank)

    def _nccl_counts(self, line: Line, rank: int | None) -> None:
        counts = _COUNTS.match(line.rest)
        rank, group = self._nccl_rank(line, rank)
        if not counts or rank is None:
            return
        name = group[1].decode() if group and group[1] else None
        # "None yet" is -1, which some versions print as an unsigned number.
        launched, finished = (
            number if 0 < number < 2**63 else 0 for number in map(int, counts.groups())
        )
        self._counts[rank, name] = Counts(rank, name, launched, finished)
        if not (failed := _FAILED_AT.search(line.before)):
            return
        own, description = self._timeouts.setdefault(rank, []), group and group[2]
        label = name and label_of(
            name, description.decode(errors="replace") if description else None
        )
        for index, each in enumerate(own):
            if each.seq == int(failed[1]) and each.group in (None, name):
                own[index] = dataclasses.replace(each, group=name, label=label)
                return
        if len(own) < _MOST_TIMEOUTS:
            own.append(Timeout(rank, None, None, int(failed[1]), group=name, label=label))

    def _nccl_stack(self, line: Line, rank: int | None) -> None:
        frames = _NCCL_FRAME.findall(line.text, line.at, line.at + 2**13)
        if rank is not None and (own := self._timeouts.get(rank)):
            own[-1] = dataclasses.replace(own[-1], site=_user_site(frames))

    def _gloo_rank(self, line: Line, rank: int | None) -> int | None:
        """Gloo's own lines have none."""
        launcher = _LAUNCHER.search(line.before) if rank is None else None
        if launcher or (rank is None and self._file_rank is not None):
            self._notes[_GUESSED_RANKS] = None
            return int(launcher[launcher.lastindex or 0]) if launcher else self._file_rank
        return rank

    def _gloo_timeout(self, line: Line, prefix: int | None) -> None:
        waited, rank = _GLOO_WAIT.match(line.rest), self._gloo_rank(line, prefix)
        if not waited:
            return
        if rank is None:
            self._notes[_NO_RANK] = None
            return
        frames = _traceback(line, prefix)
        names = [
            name.decode()
            for file, _, name in frames
            if b"/torch/distributed/" in file and name.isascii()
        ]
        op = next(filter(None, map(op_of, names)), None)
        site = _user_site([frame[:2] for frame in reversed(frames)])
        self._timeouts.setdefault(rank, [])[:] = [
            Timeout(rank, op, int(waited[1]) / 1e3, site=site)
        ]

    def _gloo_sizes(self, line: Line, rank: int | None) -> None:
        if sizes := _GLOO_SIZES.search(line.rest):
            text = f"was sent {int(sizes[1]):,} bytes where it expected {int(sizes[2]):,}"
            self._log.size_error = self._log.size_error or (self._gloo_rank(line, rank), text)

    def _barrier(self, line: Line, _: int | None) -> None:
        if absent := _ABSENT.search(line.before):
            self._log.named_absent.update(map(int, re.findall(rb"\d{1,7}", absent[1])))

    def _exception(self, line: Line, rank: int | None) -> None:
        raised = _RAISED.search(line.before)
        if rank is None or not raised or any(text in line.rest for text in _TIMEOUTS):
            return
        if any(text in line.rest for text in _EFFECTS):
            self._log.cut_off.add(rank)
        else:
            self._log.errors[rank] = (raised[1] + line.rest[:300]).decode(errors="replace").strip()

    def _exit_code(self, line: Line, _: int | None) -> None:
        """A rank that the launcher or the watchdog ended has another signal than these."""
        ended = _ENDED.search(line.text, max(line.at - 2**9, 0), line.at)
        status = re.match(rb"exitcode  : (-\d{1,2})\b", line.rest)
        if not ended or not status:
            return
        rank, signal = int(ended[1]), -int(status[1])
        if name := {7: "SIGBUS", 9: "SIGKILL", 11: "SIGSEGV"}.get(signal):
            self._log.errors.setdefault(rank, f"it was ended by {name}")
        elif signal == 6 and self._log.size_error and self._log.size_error[0] is None:
            self._log.size_error = rank, self._log.size_error[1]
        self._scanner.ranks.add(rank)

    def _size(self, line: Line, _: int | None) -> None:
        text = line.before[-2:] + line.rest
        if (found := _SIZE.search(text)) and (found[2] or b"NCCL INFO" in line.before):
            size = int(found[1]) if found[1] else int(found[2]) + 1
            self._log.world_size = max(self._log.world_size, size)

    def _folded(self, line: Line, _: int | None) -> None:
        if b"NCCL" in line.before or b"gloo" in line.before:
            self._notes[_FOLDED] = None


def _traceback(line: Line, rank: int | None) -> list[tuple[bytes, bytes, bytes]]:
    """The frames that this rank printed before its exception, the outermost first."""
    frames: list[tuple[bytes, bytes, bytes]] = []
    for text in reversed(line.text[max(line.at - 2**18, 0) : line.at].split(b"\n")):
        if rank_prefix(text) != rank:
            continue
        if b"Traceback (most recent" in text:
            return frames
        if frame := _FRAME.search(text):
            frames.insert(0, (frame[1], frame[2], frame[3]))
    return []


def _user_site(frames: Sequence[tuple[bytes, bytes]]) -> str | None:
    """Takes the innermost first."""
    sites = ((file.decode(errors="replace"), line.decode()) for file, line in frames)
    own = (site for site in sites if not library_in(site[0]) and "/commlens/" not in site[0])
    return next(map(":".join, own), None)
