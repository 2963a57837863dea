"""Tells Ray's ordinary teardown of a worker from a death."""

import signal

from commlens.record import layout
from commlens.record.decoding import Record
from commlens.record.samples import samples_of
from commlens.record.set_up import DESTROY
from commlens.record.waiting import waits_for_a_ray_task

_LAST_SAMPLES = 3  # the newest may be a glimpse of the teardown itself


def was_dismissed(record: Record) -> bool:
    """Whether a process that has ended is a worker that Ray dismissed, outside any op.

    Ray ends a worker from C++ with the status 1, or else with a signal, and only then must it have
    destroyed its groups or be without a task. Whoever still needed the worker fails or waits in an
    op, and that is found as ever.
    """
    header, stamps = record.header, record.piece.events[-1:, 0]
    if not header.is_ray_worker or header.signal not in (0, signal.SIGTERM, signal.SIGKILL):
        return False
    if (layout.STATUS.of(stamps) != layout.OK).any():
        return False
    if header.state == layout.State.EXITED:
        return header.exit_code == 1 and header.ended_before_ns > 0  # only its keeper saw that
    if record.set_up.last and record.set_up.last.op == DESTROY:
        return True
    samples = samples_of(record.image)
    launchers = {call.caller.thread for call in record.calls} or {"MainThread"}
    since_ns = samples.until_ns - _LAST_SAMPLES * samples.period_s * 1e9
    return any(
        waits_for_a_ray_task(samples.stack(cell))
        for thread in samples.threads
        if thread.name in launchers
        for cell in thread.stack[max(thread.start_ns.searchsorted(since_ns) - 1, 0) :].tolist()
    )
