"""Real installs of the frameworks, on scripts that know nothing of commlens."""

import sys
from pathlib import Path

import pytest
from jobs.workload import LOAD_S, MICROBATCHES, SLOW_RANK, STEPS

import commlens
from commlens.views.terminal import report_text
from support import cli

pytestmark = [pytest.mark.frameworks, pytest.mark.usefixtures("hook_built")]

JOBS = Path(__file__).with_name("jobs")
ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_OFFLINE": 1,
    "HF_HUB_DISABLE_TELEMETRY": 1,
    "DO_NOT_TRACK": 1,
    "MASTER_ADDR": "127.0.0.1",
}


def torchrun(size, name, *arguments):
    return [*cli.TORCHRUN, "--nproc-per-node", size, JOBS / name, *arguments]


COMMANDS = {
    "trainer": torchrun(2, "trainer_job.py"),
    "accelerate": torchrun(2, "accelerate_job.py"),
    "lightning": [sys.executable, JOBS / "lightning_job.py"],
    "zero-1": torchrun(2, "deepspeed_job.py", 1),
    "zero-3": torchrun(2, "deepspeed_job.py", 3),
    "fsdp": torchrun(4, "fsdp_job.py"),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_true_steps_and_the_slow_rank(tmp_path, name):
    records = tmp_path / "records"
    cli.commlens_cli("run", "-o", records, "--", *COMMANDS[name], env=ENVIRONMENT, cwd=tmp_path)
    run = commlens.load(records)
    report, text = run.report(), report_text(run.report())
    steps = report.steps
    assert (steps.count, steps.source, steps.microbatches) == (STEPS, "optimizer", MICROBATCHES)
    [slowdown] = [each for each in report.slowdowns if each.ranks]
    assert (slowdown.kind, slowdown.ranks) == ("rank", (SLOW_RANK,)), text
    assert slowdown.cost_s == pytest.approx(MICROBATCHES * LOAD_S, rel=0.3), text
    if name in ("trainer", "lightning"):
        assert {5, 11} <= set(steps.between_after), text
    assert run.check().findings == ()
