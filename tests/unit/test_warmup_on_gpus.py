"""The warm-up of a job whose host runs ahead of its GPU."""

import numpy as np
import pytest

from commlens.analysis.steps.boundaries import StepBoundaries
from commlens.analysis.steps.lead import LeadSteps, StepColumns
from commlens.analysis.steps.run_steps import find_steps

HOST_MS = [10, 48, 43, 38, 20, 22, 18, 21, 22, 24, 17, 11]


@pytest.mark.parametrize(
    ("first_ms", "settled", "warmup"), [([300], 0, 1), ([300], 2, 2), ([300, 900, 600], 0, 3)]
)
def test_it_is_that_of_the_gpus_steps_and_not_of_the_hosts(first_ms, settled, warmup):
    count = len(HOST_MS)
    zeros, marked_ns = np.zeros(count, int), np.cumsum(HOST_MS) * 10**6
    marks = StepBoundaries("optimizer", count, zeros, np.arange(count), zeros - 1, marked_ns)
    assert find_steps(marks, 0, None, is_done=True).warmup == 4
    reached_ns = np.cumsum(first_ms + [300] * (count - len(first_ms))) * 10**6
    lead = LeadSteps(
        StepColumns(marked_ns, zeros.astype(bool), zeros * 0.0, zeros - 1, reached_ns),
        found=True,
        first_last=0,
        sure=True,
        closing_line=None,
        settled=settled,
        microbatches=None,
        uses_gpu=True,
        last_ok_ns=marked_ns[-1],
        unfinished_ns=zeros[:0],
    )
    assert find_steps(marks, 0, lead, is_done=True).warmup == warmup


def test_it_is_found_although_the_first_ranks_record_begins_late():
    steps = np.r_[6:12, 0:12]
    ends_ns = np.cumsum([300, 900, 600] + [300] * 9)[steps] * 10**6
    marks = StepBoundaries(
        "optimizer", 12, np.repeat([0, 1], [6, 12]), steps, steps * 0 - 1, ends_ns
    )
    assert find_steps(marks, 0, None, is_done=True).warmup == 3
