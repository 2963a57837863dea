"""Says how to record a job whose launcher doesn't pass our environment on to its workers."""

import contextlib
from collections.abc import Set
from pathlib import Path

import psutil

from commlens.capture import settings

RAY = (
    "if Ray's cluster was already running, its workers don't get this command's environment. "
    "Give ray.init, or `ray job submit`, the runtime_env "
    '{"worker_process_setup_hook": "commlens.enable", "env_vars": {"COMMLENS_DIR": DIR}}, '
    f"and for this command to watch them, its {settings.RUN_IDS} in env_vars too"
)
SSH = (
    "ssh doesn't pass this command's environment on. Put `import commlens` at the top of the "
    f"script, and have the launcher export COMMLENS_DIR and {settings.RUN_IDS}, as DeepSpeed does "
    "for those in .deepspeed_env and mpirun with -x"
)
_BY_PROGRAM = {"ssh": SSH, "pdsh": SSH, "ray": RAY}


def programs_under(pid: int) -> set[str]:
    """The names of a command's processes. One that has loaded Ray counts as `ray` too."""
    found = set()
    with contextlib.suppress(psutil.Error):
        command = psutil.Process(pid)
        for process in (command, *command.children(recursive=True)):
            with contextlib.suppress(psutil.Error, OSError):
                found.add(process.name())
                if b"/ray/_raylet." in Path(f"/proc/{process.pid}/maps").read_bytes():
                    found.add("ray")
    return found


def way_out(programs: Set[str]) -> str | None:
    """For a known launcher among these. A Ray that the command itself started needs none."""
    launchers = programs - {"ray"} if "raylet" in programs else programs
    return next((way for program, way in _BY_PROGRAM.items() if program in launchers), None)
