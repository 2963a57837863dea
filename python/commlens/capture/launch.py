"""Runs a command so that every Python process under it records."""

import contextlib
import os
import resource
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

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
_SI_KERNEL = 0x80


def recording_environment(directory: Path, nccl_plugin: str | None) -> dict[str, str]:
    python_path = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    return {
        **os.environ,
        **({"COMMLENS_NCCL_PLUGIN": nccl_plugin} if nccl_plugin else {}),
        "COMMLENS_DEVICE_TIMING": os.environ.get("COMMLENS_DEVICE_TIMING") or "1",
        "COMMLENS_DIR": str(directory.absolute()),
        "PYTHONPATH": os.pathsep.join(python_path),
    }


def run(
    command: Sequence[str], directory: Path, nccl_plugin: str | None, started: Callable[[], None]
) -> int:
    """Returns the command's exit status, or minus the signal that ended it.

    Raises `OSError` if it can't be started. The signals that are passed on stay blocked, also in
    any thread that `started` makes.
    """
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, there would be no status
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    # Unlike subprocess, this keeps every inherited descriptor open: MPI launchers talk over one.
    pid = os.posix_spawnp(
        command[0],
        list(command),
        recording_environment(directory, nccl_plugin),
        setsigmask=mask,
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # which Python ignores for its own sake
    )
    started()
    while True:
        received = signal.sigwaitinfo(awaited)
        if received.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
        elif received.si_code != _SI_KERNEL or received.si_signo == signal.SIGHUP:
            # The terminal sends Ctrl-C to the command too, and a second one often means "abort".
            os.kill(pid, received.si_signo)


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
