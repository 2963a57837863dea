"""Silent faults, exceptions and uneven loops, where hosts run ahead of their GPUs."""

import pytest

from support import hangs, silent_jobs
from support.backends import BACKENDS
from support.hangs import HANGS
from support.silent_jobs import SILENT, Silent

CASES = [
    "never waited for",
    "waited for",
    "metric dropped",
    "layers dropped differently",
    "layers dropped alike",
    "unfrozen",
    "unfrozen and wrapped again",
    "root not sharded",
    "one rank skips",
    "compression hook",
]


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "nccl") for name in CASES), ("never waited for", "nccl2")]
)
def test_only_a_job_with_a_fault_has_a_finding(emulated, tmp_path, name, backend):
    check = silent_jobs.check_of(SILENT[name], BACKENDS[backend], tmp_path)
    silent_jobs.assert_is_right(SILENT[name], check)


def test_a_wait_for_a_groups_last_op_is_a_wait_for_all_on_nccl(emulated, tmp_path):
    case = Silent(silent_jobs.asynchronous(slice(-1, None)))
    silent_jobs.assert_is_right(case, silent_jobs.check_of(case, BACKENDS["nccl"], tmp_path))


@pytest.mark.parametrize(
    "name",
    [
        "error, then a barrier",
        "error, then no op",
        "saves by its own clock",
        "resumed at different steps",
    ],
)
def test_why_a_rank_left_its_loop_is_the_same_on_nccl(emulated, tmp_path, name):
    for check in hangs.checks_of(HANGS[name], tmp_path, BACKENDS["nccl"]):
        hangs.assert_is_right(HANGS[name], check)
