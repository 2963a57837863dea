"""Real installs of the frameworks, on scripts that know nothing of commlens."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from jobs.workload import LOAD_S, MICROBATCHES, SLOW_RANK, STEPS

import commlens
from commlens.views.diagnosis import check_text
from commlens.views.terminal import report_text
from support import cli
from support.ranks import wait_until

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
    cause = slowdown.causes[0]
    assert (cause.cause, cause.function, cause.share > 0.7) == ("data", "__getitem__", True), text
    assert slowdown.user_site.startswith(str(JOBS))
    if name in ("trainer", "lightning"):
        assert {5, 11} <= set(steps.between_after), text
    assert run.check().findings == ()


def lines_in(text):
    return [cli.source_of(f"{JOBS / site}") for site in re.findall(r"\w+_job.py:\d+", text)]


def test_a_slow_callback_is_a_pause_in_that_function(tmp_path):
    records, env = tmp_path / "records", ENVIRONMENT | {"MISTAKE": "upload"}
    cli.commlens_cli("run", "-o", records, "--", *COMMANDS["trainer"], env=env, cwd=tmp_path)
    slowdown = commlens.load(records).report().slowdowns[0]
    assert (slowdown.kind, slowdown.ranks, slowdown.causes[0].function) == ("pause", (0,), "on_log")
    assert "time.sleep(0.5)  # upload" in lines_in(slowdown.message)


@pytest.mark.parametrize(
    ("name", "mistake", "ranks", "step"),
    [
        ("trainer", "evaluate", (), STEPS),
        ("lightning", "log", (0,), 3),
        ("lightning", "uneven", (1,), 4),
        ("lightning", "save", (0,), 4),
        ("zero-1", "save", (0,), 4),
    ],
)
def test_a_hang_names_the_line_to_change(tmp_path, name, mistake, ranks, step):
    records = tmp_path / "records"
    command = map(str, [cli.COMMLENS, "run", "-o", records, "--", *COMMANDS[name]])
    env = cli.environment(ENVIRONMENT | {"MISTAKE": mistake})

    def settled():
        with contextlib.suppress(commlens.InputError):
            check = commlens.load(records).check(3)
            # On a busy machine a job also stands still that long while it imports or shuts down.
            is_found = any(each.step is not None for each in check.findings)
            return is_found and (check.idle_s or "running" not in check.states) and check

    with subprocess.Popen(command, env=env, cwd=tmp_path, start_new_session=True) as job:
        try:
            check = wait_until(settled, 240)
            for process in check.processes:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
        finally:
            os.killpg(job.pid, signal.SIGTERM)
    text = check_text(check)
    assert [(each.ranks, each.step) for each in check.findings] == [(ranks, step)], text
    assert any(line.endswith(f"# {mistake}") for line in lines_in(text)), text
