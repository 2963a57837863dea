"""The process that monitors a job for `commlens run`.

It is a process of its own so that nothing that goes wrong in an analysis can end `run`, and the job
with it. It reads its options as a line of JSON, and then another line if the command has failed. It
answers with a line of JSON if the job is to be ended.
"""

import contextlib
import json
import os
import select
import shlex
import signal
import sys
from dataclasses import asdict
from pathlib import Path

import psutil

from commlens.analysis.hangs.findings import SILENT_FIELDS, Finding
from commlens.capture import settings
from commlens.capture.verdict_board import VerdictBoard
from commlens.commands.on_finding import OnFinding
from commlens.commands.supervisor import Hang, MonitorOptions
from commlens.commands.verdict_poster import VerdictPoster
from commlens.errors import InputError
from commlens.monitor.alerts import Item
from commlens.monitor.monitor import Monitor, Snapshot
from commlens.views.diagnosis import check_text
from commlens.views.live import item_json
from commlens.views.text import printable

_SHARE_OF_A_CORE = 0.05  # it runs on the job's host, and the job comes first
_POLLS = 4  # in the time that makes an op stuck, so that a hang is seen soon after it counts


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # `run` has some blocked
    options = MonitorOptions(**json.loads(sys.stdin.buffer.raw.readline()))  # type: ignore[union-attr]
    monitor = Monitor(
        Path(options.directory),
        options.stuck_after_s,
        share=_SHARE_OF_A_CORE,
        analyses=options.on_finding is not None,
        run_id=options.run_id,
    )
    interval_s, suspension = min(options.stuck_after_s / _POLLS, 0.5), _Suspension()
    poster = VerdictPoster(VerdictBoard(options.verdict_board, options.run_id), monitor)
    with OnFinding(options.on_finding) as command:
        failed, told = False, None
        while not failed:
            if select.select([sys.stdin], [], [], monitor.pause_s(interval_s))[0]:
                if not sys.stdin.readline():
                    return
                failed = True
            try:
                suspended = suspension.happened()
                look = poster.look(thorough=failed, suspended=suspended)
                ends = options.kills and not (failed or suspended) and monitor.is_overdue()
            except InputError:
                continue
            for item in look.news:
                command.tell(item_json(item))
            stuck = look.hang or next((f for f in look.findings if f.kind == "stuck"), None)
            identity = stuck and (look.attempt, *_identity(stuck))
            if failed:
                _print_diagnosis("the command failed", options, look)
            elif ends:
                _print_diagnosis("the job hangs, and is being ended", options, look)
                worlds = [each.records for each in monitor.directory.worlds]
                run_ids = sorted(set().union(*(each.run_ids for each in worlds)))
                hang = Hang(run_ids, all(each.is_whole for each in worlds), settings.job_id())
                print(json.dumps(asdict(hang)), flush=True)
                return
            elif identity and identity != told:
                fate = "is left running"
                if options.kills and look.hang and not monitor.directory.job.may_be_mixed:
                    fate = f"will be ended after {options.stuck_after_s:g} s without progress"
                _print_diagnosis(f"the job looks stuck, and {fate}", options, look)
                told = identity
            elif not stuck and any(map(_is_silent_fault, look.news)):
                _print_diagnosis("the job has a fault, and runs on", options, look)


class _Suspension:
    """Notices when `commlens run`, which is this process's parent, is stopped.

    Ctrl-Z stops it and not us. Whoever stops every process is noticed through SIGCONT.
    """

    def __init__(self) -> None:
        self._run, self._was_stopped = psutil.Process(os.getppid()), False
        signal.signal(signal.SIGCONT, lambda *_: setattr(self, "_was_stopped", True))

    def happened(self) -> bool:
        """Tells whether `run` has been stopped at any time since the last call."""
        is_stopped = False
        with contextlib.suppress(psutil.Error):
            is_stopped = self._run.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        was_stopped, self._was_stopped = self._was_stopped, is_stopped
        return was_stopped or is_stopped


def _is_silent_fault(item: Item) -> bool:
    fields = (*SILENT_FIELDS, "module")
    return isinstance(item, Finding) and item.field in fields and not item.suspected


def _identity(hang: Finding) -> tuple[object, ...]:
    return hang.world, hang.kind, hang.ranks, hang.group, hang.seq


def _print_diagnosis(occasion: str, options: MonitorOptions, look: Snapshot) -> None:
    if look.check and look.findings:
        source = printable(f"commlens check {shlex.quote(options.directory)}")
        with contextlib.suppress(OSError):
            sys.stderr.write(
                f"commlens: {occasion}. `{source}` says:\n\n{check_text(look.check)}\n\n"
            )
            sys.stderr.flush()


if __name__ == "__main__":
    main()
