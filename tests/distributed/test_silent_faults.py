"""Faults with which a job exits 0, and their healthy twins, on Gloo."""

import itertools
import subprocess
import sys
import time

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import commlens
from commlens.monitor.monitor import Monitor
from support import cli
from support.backends import BACKENDS
from support.hung_jobs import FOR_EVER_S
from support.ranks import wait_until
from support.silent_jobs import SILENT, WIDTH, assert_is_right, check_of, layers


@pytest.mark.parametrize("name", SILENT)
def test_only_a_job_with_a_fault_has_a_finding(hook_built, tmp_path, name):
    assert_is_right(SILENT[name], check_of(SILENT[name], BACKENDS["gloo"], tmp_path))


def unfreezing(step, goes_on):
    def job(rank):
        module = layers("cpu")
        module[0].requires_grad_(False)
        model, optimizer = DistributedDataParallel(module), torch.optim.SGD(module.parameters(), 0)
        for done in itertools.takewhile(goes_on, itertools.count()):
            module[0].requires_grad_(done >= step)
            model(torch.ones(WIDTH)).sum().backward()
            optimizer.step()

    return job


def test_the_first_step_is_known_after_the_record_has_wrapped(run_job, tmp_path):
    env = {"COMMLENS_DIR": tmp_path, "COMMLENS_BUFFER_MB": 0.25}
    run_job(unfreezing(30, lambda step: step < 1200), env=env)
    run = commlens.load(tmp_path)
    [finding] = run.check().findings
    assert run.events["step"].min() > 30
    assert (finding.field, finding.step, finding.suspected) == ("unreduced", 30, False)
    assert "(1,170 steps)" in finding.message


def test_a_monitor_finds_a_fault_that_begins_while_the_job_runs(start):
    job = start(unfreezing(100, lambda _: time.sleep(0.005) is None), size=2)
    monitor = Monitor(job.directory, FOR_EVER_S, share=1, analyses=False)
    news = []

    def has_news():
        look = monitor.look()
        news.extend(look.news)
        assert look.hang is None and not monitor.is_overdue()
        return news

    wait_until(has_news)
    assert [(each.field, each.step, each.ranks) for each in news] == [("unreduced", 100, (0, 1))]


@pytest.mark.smoke
def test_run_tells_of_a_silent_fault_and_leaves_the_job_running(hook_built, tmp_path):
    script = cli.write_script(
        tmp_path / "job.py",
        """
        import os, pathlib, time, torch, torch.distributed as dist
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", "file://" + os.path.abspath("store"), None, 2, rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        optimizer, is_told = torch.optim.SGD(model.parameters(), 0), torch.zeros(1)
        while not is_told:
            model.module(torch.ones(8)).sum().backward()
            optimizer.step()
            time.sleep(0.01)
            is_told += "runs on" in pathlib.Path("errors").read_text()
            dist.all_reduce(is_told)
        del model
        dist.destroy_process_group()
        rank or os.wait()
        """,
    )
    command = [cli.COMMLENS, "run", "--on-hang", "kill", "--", sys.executable, script]
    with (tmp_path / "errors").open("w") as errors:
        subprocess.run(command, cwd=tmp_path, stderr=errors, timeout=120, check=True)
    assert (tmp_path / "errors").read_text().count("gradients that nothing has reduced") == 1
