"""The process that follows a job for `commlens run`.

It is apart so that nothing that goes wrong in an analysis can end `run`, and the job with it. Its
orders come as a line of JSON, and then a line if the command has failed.
"""

import contextlib
import json
import select
import shlex
import signal
import sys
from pathlib import Path

from commlens.analysis.diagnosis.findings import Finding
from commlens.commands.on_finding import OnFinding
from commlens.commands.supervisor import Orders
from commlens.errors import InputError
from commlens.monitor.looking import Look, Monitor
from commlens.views.diagnosis import check_text
from commlens.views.live import item_json
from commlens.views.text import printable

_SHARE_OF_A_CORE = 0.05
_LOOKS = 4  # in the time that makes an op stuck, and at least two a second


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # `run` has some blocked
    orders = Orders(**json.loads(sys.stdin.buffer.raw.readline()))  # type: ignore[union-attr]
    monitor = Monitor(
        Path(orders.directory),
        orders.stuck_after_s,
        share=_SHARE_OF_A_CORE,
        analyses=orders.on_finding is not None,
        earlier=set(orders.earlier),
    )
    interval_s = min(orders.stuck_after_s / _LOOKS, 0.5)
    with OnFinding(orders.on_finding) as command:
        failed, told = False, None
        while not failed:
            if select.select([sys.stdin], [], [], monitor.pause_s(interval_s))[0]:
                if not sys.stdin.readline():
                    return
                failed = True
            try:
                look = monitor.look(thorough=failed)
            except InputError:
                continue
            for item in look.news:
                command.tell(item_json(item))
            hang = look.hang and (look.attempt, *_identity(look.hang))
            if failed:
                _say("the command failed", orders, look)
            elif hang and orders.kills:
                _say("the job hangs, and is being ended", orders, look)
                print("hung", flush=True)
                return
            elif hang and hang != told:
                _say("the job looks stuck, and is left running", orders, look)
                told = hang


def _identity(hang: Finding) -> tuple[object, ...]:
    return hang.kind, hang.ranks, hang.group, hang.seq


def _say(occasion: str, orders: Orders, look: Look) -> None:
    if look.check and look.findings:
        source = printable(f"commlens check {shlex.quote(orders.directory)}")
        with contextlib.suppress(OSError):
            sys.stderr.write(
                f"commlens: {occasion}. `{source}` says:\n\n{check_text(look.check)}\n\n"
            )
            sys.stderr.flush()


if __name__ == "__main__":
    main()
