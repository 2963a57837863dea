"""What the compute stream waits for, when ops run on other streams."""

import pytest
import torch

from support import emulator
from support.emulator import MS, Kernel, all_reduce, settled

CLOCK_ERROR_NS = 2 * MS


def blocked_ns(event):
    return event.blocked_start_ns, event.blocked_end_ns


def through_an_event(kind):
    def wait(waiting, side):
        (event := kind()).record(side)
        event.wait(waiting)

    return wait


def through_another_stream(waiting, side):
    (further := torch.cuda.Stream()).wait_stream(side)
    waiting.wait_stream(further)


WAITS = {
    "stream": lambda waiting, side: waiting.wait_stream(side),
    "another stream": through_another_stream,
    "event": through_an_event(torch.cuda.Event),
    "plain event": through_an_event(torch.Event),
    "plain stream": lambda waiting, side: torch.Stream.wait_stream(waiting, side),
    "plain stream's event": lambda waiting, side: torch.Stream.wait_event(
        waiting, torch.Stream.record_event(side)
    ),
}


@pytest.mark.parametrize("how", WAITS)
def test_an_op_on_a_side_stream_blocks_only_when_the_compute_stream_waits(run, how):
    def job():
        emulator.optimizer_step()
        compute, side, exposed = torch.cuda.current_stream(), torch.cuda.Stream(), []
        for async_op, compute_ms in [(False, 10), (True, 10), (False, 60), (True, 60)]:
            gate = Kernel(duration_ns=0)
            side.wait_stream(compute)
            with torch.cuda.stream(side):
                op = Kernel(lambda is_async=async_op: all_reduce(async_op=is_async), 40 * MS)
                if op.work:
                    op.work.wait()
            overlapped = Kernel(duration_ns=compute_ms * MS)
            WAITS[how](compute, side)
            for kernel in (op, overlapped, gate):
                kernel.release()
            torch.cuda.synchronize()
            exposed.append((overlapped.times[1], op.times[1]))
        return settled(), exposed, side.stream_id

    events, exposed, stream_id = run(job)
    assert {(event.timing, event.stream) for event in events} == {("device", stream_id)}
    assert list(map(blocked_ns, events)) == [
        *(pytest.approx(each, abs=CLOCK_ERROR_NS) for each in exposed[:2]),
        *[(None, None)] * 2,
    ]


def test_a_job_may_compute_on_a_stream_of_its_own(run):
    def job():
        all_reduce()
        with torch.cuda.stream(torch.cuda.Stream()):
            emulator.optimizer_step()
            gate, op = Kernel(), Kernel(all_reduce, duration_ns=20 * MS)
        op.release()
        gate.release()
        return settled(), op.times

    (first, second), times = run(job)
    assert first.stream == 0 != second.stream
    assert blocked_ns(second) == pytest.approx(times, abs=CLOCK_ERROR_NS)
