"""A run's history and its attempts, on real Gloo ranks."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import commlens
from commlens.views.diagnosis import check_text
from commlens.views.terminal import report_text
from support.hung_jobs import FOR_EVER_S
from support.ranks import start_job

pytestmark = pytest.mark.timed


def train(steps, before_step):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        before_step(step)
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()


def test_an_incident_outlives_its_events(run_job, tmp_path):
    def augment():
        time.sleep(0.002)

    def read_shard(step):
        if dist.get_rank() == 1 and 40 <= step < 80:
            time.sleep(0.05)

    def job(rank):
        train(1600, lambda step: (augment(), read_shard(step)))

    run_job(job, env={"COMMLENS_DIR": tmp_path, "COMMLENS_BUFFER_MB": 0.125})
    report, page = commlens.load(tmp_path).page()
    history, text = report.history, report_text(report)
    assert history.steps == 1600 and 1000 < history.first_full_step < 1600
    incident = history.incidents[0]
    assert (incident.ranks, incident.function, incident.part) == ((1,), "read_shard", "compute")
    assert (incident.first_step, incident.last_step) == pytest.approx((40, 79), abs=5)
    assert incident.lost_s == pytest.approx(2, rel=0.1)
    assert "was lost to rank 1" in text and "in read_shard (test_whole_run.py:" in text
    assert "There is no straggler." not in text and '<rect class="incident"' in page
    assert 32 <= max(history.step_times, key=lambda each: each.step_s).last_step <= 128


def test_a_job_that_runs_beside_another_is_no_restart_of_it(start, tmp_path):
    for _ in range(2):
        start(lambda rank: time.sleep(FOR_EVER_S), size=2)
    run = commlens.load(tmp_path)
    assert [each.attempt for each in run.report().attempts] == [2]
    assert "The job" not in check_text(run.check())


@pytest.mark.smoke
def test_a_job_that_crashed_twice_and_then_finished(hook_built, tmp_path):
    def attempt(restart, steps):
        def before_step(step):
            time.sleep(0.04)
            if dist.get_rank() == 1 and step == steps - 1 and restart < 2:
                os._exit(3) if restart else os.kill(os.getpid(), signal.SIGKILL)

        def job(rank):
            try:
                train(steps, before_step)
            except RuntimeError:
                os._exit(1)
            os._exit(0)

        env = {"COMMLENS_DIR": tmp_path, "TORCHELASTIC_RESTART_COUNT": restart}
        with start_job(job, env=env) as (processes, _):
            for process in processes:
                process.join(60)

    attempt(2, 3)  # an earlier run, which finished
    began_s = time.monotonic()
    for restart, steps in enumerate((16, 21, 10)):
        time.sleep(restart * 0.5)
        attempt(restart, steps)
    whole_s = time.monotonic() - began_s

    run = commlens.load(tmp_path)
    report, check = run.report(), run.check()
    assert [(each.attempt, each.ended_by, each.ranks, each.steps) for each in report.attempts] == [
        (2, "dead", (1,), 15),
        (3, "dead", (1,), 20),
        (4, "finished", (), 10),
    ]
    assert report.goodput == pytest.approx(45 * report.steps.median_s / whole_s, abs=0.05)
    assert report.attempts[0].restart_s is None
    assert report.attempts[1].restart_s > 0.5 and report.attempts[2].restart_s > 1
    assert report.repeated_hosts == (os.uname().nodename,)
    assert (check.findings, check.attempts) == ((), report.attempts)
    assert "The job failed twice, and then finished. Goodput is" in check_text(check)
    assert commlens.load(tmp_path, attempt=2).check().attempts == report.attempts
    assert len(commlens.load(tmp_path, attempt=1).report().attempts) == 1
