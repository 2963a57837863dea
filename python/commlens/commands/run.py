"""`commlens run`, which starts a job with the recorder loaded, and watches it for hangs."""

import contextlib
import enum
import os
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from commlens.commands.options import OnFindingCommand, seconds_option
from commlens.errors import InputError, warn
from commlens.views.text import printable
from commlens.wording import plural

_LEAST_JOB_S = 1  # a command that fails sooner has not even imported torch, and has said why


class OnHang(str, enum.Enum):
    """What `--on-hang` does about a job that hangs."""

    WARN = "warn"
    KILL = "kill"


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="DIR", envvar="COMMLENS_DIR", help="Where the records go."
        ),
    ] = Path("commlens-records"),
    nccl_plugin: Annotated[
        bool,
        typer.Option(
            "--nccl-plugin", help="Add NCCL's kernel times, graph replays and direct calls."
        ),
    ] = False,
    nccl_proxy: Annotated[
        bool,
        typer.Option("--nccl-proxy", help="As --nccl-plugin, with progress per channel and peer."),
    ] = False,
    stuck_after: Annotated[
        float, seconds_option("Print the diagnosis when the job has been stuck this long.")
    ] = 120,
    on_hang: Annotated[
        OnHang,
        typer.Option(
            metavar="warn|kill",
            help="With kill, end a job that has been stuck that long, and exit with 75.",
        ),
    ] = OnHang.WARN,
    grace: Annotated[
        float, seconds_option("With --on-hang kill, the time from SIGTERM to SIGKILL.")
    ] = 30,
    on_finding: OnFindingCommand = None,
) -> None:
    """Record every Python process that a command starts."""
    from commlens.capture import launch, task_limit, verdict_board
    from commlens.commands.supervisor import HUNG_STATUS, MonitorOptions, Supervisor, why_no_record

    run_id = os.urandom(4).hex()
    plugin = "proxy" if nccl_proxy else "1" if nccl_plugin else None
    environment = launch.recording_environment(output, plugin, run_id)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # whatever we fail to print, we stay with the job
    try:
        if shortage := task_limit.shortage():
            warn(f"the job is not watched for hangs, since {shortage}")
            launch.become(command, environment)
        mask = launch.hold_signals()
        environment[verdict_board.VARIABLE] = board = verdict_board.make_board(run_id)
        options = MonitorOptions(
            str(output), stuck_after, on_hang is OnHang.KILL, on_finding, run_id, board
        )
        supervisor = Supervisor(options, grace)
        began_s = time.monotonic()
        job = launch.start(command, environment, mask)
    except OSError as error:
        raise InputError(f"can't run {command[0]}: {error.strerror}") from error
    supervisor.watch(job.pid)
    status = job.wait()
    with contextlib.suppress(KeyboardInterrupt, OSError):
        launch.stop_passing_on()
        made, hung = supervisor.finish(failed=status != 0)
        status = HUNG_STATUS if hung else status
        if made:
            hint = f"commlens {'check' if status else 'report'} {shlex.quote(str(output))}"
            note = f"commlens: made {plural(len(made), 'record')}; see {hint}"
            print(printable(note), file=sys.stderr)
        elif made is None:
            warn(printable(f"the file system of {output} does not answer"))
        elif status == 0 or time.monotonic() - began_s > _LEAST_JOB_S:
            why = why_no_record(output, {*supervisor.programs, os.path.basename(command[0])})
            warn(printable(f"no operation was recorded in {output}: {why}"))
    launch.exit_like(status)
