"""Runs a command so that every Python process under it records."""

import contextlib
import ctypes
import os
import re
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

from commlens.capture import settings

_STARTUP = Path(__file__).with_name("startup")
_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}
_AWAITED = {*_PASSED_ON, signal.SIGCHLD}
_SET_PARENT_DEATH_SIGNAL = 1
_SENDING_S = 0.05  # for a sender that goes through the processes one by one


def recording_environment(directory: Path, nccl_plugin: str | None, run_id: str) -> dict[str, str]:
    python_path = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    return {
        **os.environ,
        **({"COMMLENS_NCCL_PLUGIN": nccl_plugin} if nccl_plugin else {}),
        "COMMLENS_DEVICE_TIMING": os.environ.get("COMMLENS_DEVICE_TIMING") or "1",
        "COMMLENS_DIR": str(directory.absolute()),
        settings.RUN_IDS: "-".join(filter(None, [run_id, settings.run_ids()])),
        "PYTHONPATH": os.pathsep.join(python_path),
    }


def hold_signals() -> set[int | signal.Signals]:
    """Blocks those that are passed on, also in any later thread. Returns the earlier mask."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, there would be no status
    return signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)


def become(command: Sequence[str], environment: dict[str, str]) -> NoReturn:
    """Runs the command in place of this process. Raises `OSError` if it can't be started."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)


def start(command: Sequence[str], environment: dict[str, str], mask: Iterable[int]) -> "Launched":
    """`mask` is from `hold_signals`. Raises `OSError` if it can't be started."""
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def as_if_alone() -> None:
        prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))  # the one that we can't pass on
        if os.getppid() != parent:
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    # MPI launchers talk over an inherited descriptor.
    return Launched(
        subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=as_if_alone)
    )


class Launched:
    """A command that gets each signal once, whether that is sent to us, to it or to both.

    Nothing in a signal says whether the whole process group got it, as from a terminal, or every
    process, as from Slurm. So a witness sits beside the command with its signals blocked. What is
    pending there has reached the command too, for which a second one often means "abort".
    """

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process, self.pid = process, process.pid
        self._witness = _start_witness()

    def wait(self) -> int:
        """Returns the command's exit status, or minus the signal that ended it."""
        while (status := self._process.poll()) is None:
            if (first := signal.sigwait(_AWAITED)) != signal.SIGCHLD:
                self._pass_on(first)
            self._reap_orphans()
        _dismiss(self._witness)
        return status

    def _reap_orphans(self) -> None:
        """A container's first process gets all of them as its children."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        while (ended := os.waitid(os.P_ALL, 0, flags)) and ended.si_pid != self.pid:
            if self._witness and ended.si_pid == self._witness.pid:
                self._witness.wait()
            with contextlib.suppress(ChildProcessError):  # another thread has waited for it
                os.waitpid(ended.si_pid, os.WNOHANG)

    def _pass_on(self, first: int) -> None:
        time.sleep(_SENDING_S)
        received = {first}
        while more := signal.sigtimedwait(_PASSED_ON, 0):
            received.add(more.si_signo)
        witness, self._witness = self._witness, _start_witness()
        has_seen = witness and witness.poll() is None and os.getpgid(self.pid) == os.getpgrp()
        pending = _pending_in(witness.pid) if witness and has_seen else 0
        _dismiss(witness)
        for number in sorted(received):
            if not pending >> (number - 1) & 1:
                os.kill(self.pid, number)


def _start_witness() -> "subprocess.Popen[bytes] | None":
    """None if the job has used up the user's processes. Every signal is then passed on."""
    until_dismissed = [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"]
    quiet = subprocess.DEVNULL
    with contextlib.suppress(OSError):
        return subprocess.Popen(until_dismissed, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
    return None


def _dismiss(witness: "subprocess.Popen[bytes] | None") -> None:
    if witness:
        with witness:
            witness.kill()


def _pending_in(pid: int) -> int:
    """A bit for each signal."""
    found = re.search(rb"^ShdPnd:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes(), re.M)
    return int(found[1], 16) if found else 0


def stop_passing_on() -> None:
    """Lets Ctrl-C interrupt whatever this process still does after the command has ended."""
    while signal.sigtimedwait(_PASSED_ON, 0):
        pass
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def exit_like(status: int) -> NoReturn:
    """Ends this process the way that `run` saw the command end."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    raise SystemExit(status if status >= 0 else 128 - status)
