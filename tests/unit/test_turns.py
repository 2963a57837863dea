"""Whether a rank waits while another world has its turn, as far as its samples tell."""

import numpy as np
import pytest

from commlens.analysis.idle.spans import NO_SPANS
from commlens.analysis.idle.threads import OpThread
from commlens.analysis.job.turns import waits_during
from commlens.record.stacks import Frame, stack_of

MS = 10**6
WORKING = stack_of([Frame("/job/rollout.py", 7, "generate", None)])
WAITING = stack_of([Frame("/lib/queue.py", 171, "get", "queue.py")])
# The other world computes for 120 ms, and has all its ops in the last two.
TURN_NS = np.array([[100, 218, 220]]) * MS


def sampled(*runs):
    starts_ms, stacks = zip(*runs, strict=True)
    spans_ns = np.column_stack([starts_ms, (*starts_ms[1:], 400)]) * MS
    return OpThread(spans_ns, np.arange(len(runs)), list(stacks), np.ones(len(runs), bool), 10 * MS)


@pytest.mark.parametrize("waits_from_ms", [100, 190])
def test_samples_may_put_its_waking_before_the_end_of_that_turn(waits_from_ms):
    thread = sampled((0, WORKING), (waits_from_ms, WAITING), (213, WORKING))
    assert waits_during(TURN_NS, thread, NO_SPANS)


def test_one_that_works_meanwhile_does_not_wait():
    assert not waits_during(TURN_NS, sampled((0, WAITING), (110, WORKING)), NO_SPANS)
