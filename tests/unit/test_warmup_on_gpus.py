"""The warm-up of a job whose host runs ahead of its GPU."""

import numpy as np
import pytest

from commlens.analysis.steps.boundaries import StepBoundaries
from commlens.analysis.steps.run_steps import _by_the_gpu, find_steps

HOST_MS = [10, 48, 43, 38, 20, 22, 18, 21, 22, 24, 17, 11]


@pytest.mark.parametrize(
    ("first_ms", "settled", "warmup"), [([300], 0, 1), ([300], 2, 2), ([300, 900, 600], 0, 3)]
)
def test_it_is_that_of_the_gpus_steps_and_not_of_the_hosts(first_ms, settled, warmup):
    count = len(HOST_MS)
    columns = np.zeros(count, int), np.arange(count), np.full(count, -1), np.cumsum(HOST_MS) * 10**6
    by_host = find_steps(StepBoundaries("optimizer", count, *columns), 0, None, is_done=True)
    assert by_host.warmup == 4
    reached_ns = np.cumsum(first_ms + [300] * (count - len(first_ms))) * 10**6
    assert _by_the_gpu(by_host, reached_ns, 0, settled).warmup == warmup
