"""Parses what torchrun, torch.multiprocessing, Slurm, Open MPI and Ray say of a job's processes."""

import itertools
import re
import signal

from commlens.readers.logs.facts import Exit, Facts, WorkerEnded
from commlens.readers.logs.lines import Handlers, Line, stamp_of

# An entry of torchrun's summary has its index, time, host and rank in the four lines before its
# status. Other output may come in between.
_ENTRY_REACH = 16
_ENTRY_END = re.compile(r"(exitcode|error_file|traceback) *: ")
_ENTRY_RANK = re.compile(r"rank +: (\d{1,7}) \(local_rank: \d+\)")
_ENTRY_HOST = re.compile(r"host +: (\S{1,255})\s*$", re.MULTILINE)
_ENTRY_STATUS = re.compile(r"exitcode +: (-?\d{1,3}) \(pid: (\d{1,10})\)")
_FIRST_FAILURE = re.compile(
    r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,7}) \(pid: (\d{1,10})"
)
_CLOSING = re.compile(r"Sending process (\d{1,10}) closing signal")
_LAUNCHER = re.compile(r":\d\d\.\d{1,9} (\d{1,20}) \S+ $")  # some versions print a thread's id
_SPAWNED = re.compile(r"process (\d+) terminated with (?:signal (SIG\w+)|exit code (\d{1,3}))")
_SRUN = re.compile(r"srun: error: (\S{1,255}): (tasks? [\d,-]{1,200}): (.+)")
_MPIRUN = re.compile(
    r"process rank (\d{1,7}) with PID \d+ on node (\S{1,255}) exited on signal (\d{1,2})"
)
_SRUN_SIGNALS = {
    "Killed": signal.SIGKILL,
    "Out Of Memory": signal.SIGKILL,
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Aborted": signal.SIGABRT,
}
_FOLDED = "Ray folded like lines into one, so ranks may only seem silent: set RAY_DEDUP_LOGS=0"


class LauncherParser:
    """Adds the exits of processes to the facts, and warns of what ended the job from outside."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.handlers: Handlers = {
            "exitcode +: ": self._summary_entry,
            r"failed \(exitcode: ": self._first_failure,
            r"Sending process \d+ closing": self._closing,
            r"process \d+ terminated with": self._spawned,
            "srun: error: ": self._srun,
            r"process rank \d+ with PID": self._mpirun,
            "DUE TO (?:TIME LIMIT|NODE FAILURE|PREEMPTION)": self._cancelled,
            "oom[-_]kill event": self._out_of_memory,
            "Setting OMP_NUM_THREADS environment": self._banner,
            r"x across cluster\]": self._folded,
        }

    def _summary_entry(self, line: Line) -> None:
        """Hosts print their summaries at the same time, so only lines with its prefix count."""
        label = re.search(r"\d+: +$", line.before)
        own = line.earlier(holding=label[0].rstrip()) if label else line.earlier(_ENTRY_REACH)
        nearest = itertools.islice(own, _ENTRY_REACH)
        entry = "\n".join(itertools.takewhile(lambda text: not _ENTRY_END.search(text), nearest))
        status, rank = _ENTRY_STATUS.match(line.rest), _ENTRY_RANK.search(entry)
        if status and rank:
            host, time = _ENTRY_HOST.search(entry), re.search("time +: .*", entry)
            ended = Exit(
                status=int(status[1]),
                name=f"rank {rank[1]}",
                rank=int(rank[1]),
                host=host[1] if host else None,
                pid=int(status[2]),
                is_first=bool(re.search(r"\[0\]:\s*$|Root Cause", entry, re.MULTILINE)),
            )
            self._facts.add(line.moment._replace(stamp_s=time and stamp_of(time[0])), ended)

    def _first_failure(self, line: Line) -> None:
        if found := _FIRST_FAILURE.match(line.rest):
            name = f"local rank {found[2]} (pid {found[3]})"
            self._facts.add(line.moment, Exit(int(found[1]), name, pid=int(found[3])))
            self._worker_ended(line, int(found[3]), int(found[2]))

    def _closing(self, line: Line) -> None:
        if found := _CLOSING.match(line.rest):
            self._worker_ended(line, int(found[1]))

    def _worker_ended(self, line: Line, pid: int, failed_local_rank: int | None = None) -> None:
        if launcher := _LAUNCHER.search(line.before):
            self._facts.add(line.moment, WorkerEnded(int(launcher[1]), pid, failed_local_rank))

    def _spawned(self, line: Line) -> None:
        if found := _SPAWNED.match(line.rest):
            number = signal.Signals.__members__.get(found[2] or "")
            status = -number if number else int(found[3] or 1)
            self._facts.add(line.moment, Exit(status, f"spawned process {found[1]}"))

    def _srun(self, line: Line) -> None:
        """A task is one rank, or the torchrun of a whole host. The line doesn't say which."""
        if found := _SRUN.match(line.rest):
            host, tasks, how = found.groups()
            if number := _SRUN_SIGNALS.get(how.partition(" (")[0].strip()):
                self._facts.add(line.moment, Exit(-number, f"Slurm's {tasks}", host=host))

    def _mpirun(self, line: Line) -> None:
        if found := _MPIRUN.match(line.rest):
            ended = Exit(-int(found[3]), f"rank {found[1]}", int(found[1]), found[2])
            self._facts.add(line.moment, ended)

    def _banner(self, _: Line) -> None:
        self._facts.has_start = True

    def _cancelled(self, line: Line) -> None:
        reason = re.split(r"[^A-Z ]", line.rest.removeprefix("DUE TO "))[0].strip().lower()
        self._facts.warn(f"Slurm ended the job, and gave as its reason: {reason}")

    def _out_of_memory(self, _: Line) -> None:
        self._facts.warn("Slurm says that the OOM killer ended a process of the job")

    def _folded(self, line: Line) -> None:
        if re.search("NCCL|gloo|Error", line.before):
            self._facts.warn(_FOLDED)
            self._facts.has_gaps = True
