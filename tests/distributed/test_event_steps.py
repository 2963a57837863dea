"""An event's `step` is the report's: in `Run.events`, in exports and in the job's own process."""

import polars as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import commlens
from commlens.analysis.job import event_steps
from support.cli import commlens_cli

STEPS = 8


def train(optimizers=1, microbatches=1, marking=()):
    """Each step's first op is an all-reduce of one more element than its number."""

    def job(rank):
        models = [DistributedDataParallel(nn.Linear(4, 4)) for _ in range(optimizers)]
        stepped = [torch.optim.SGD(model.parameters()) for model in models]
        for step in range(STEPS):
            dist.all_reduce(torch.ones(step + 1, dtype=torch.int8))
            for model, optimizer in zip(models, stepped, strict=True):
                for _ in range(microbatches):
                    model(torch.ones(4)).sum().backward()
                optimizer.step()
            if rank in marking:
                commlens.step()
        dist.barrier()
        return [event.step for event in commlens.events()]

    return job


def assert_steps_are_true(run):
    tagged = run.events.filter(dtype="int8")
    assert tagged["step"].to_list() == (tagged["bytes"] - 1).to_list() == [*range(STEPS)] * 2
    report = run.report("step")
    assert report.steps.count == STEPS
    counts = dict(run.events.filter(rank=0)["step"].value_counts().rows())
    assert report.breakdown and all(row.count == counts[row.key] for row in report.breakdown)


@pytest.mark.parametrize("options", [{}, {"microbatches": 3}, {"optimizers": 2}], ids=str)
def test_steps_from_the_optimizer(run_job, tmp_path, options):
    own = run_job(train(**options), 2, {"COMMLENS_DIR": tmp_path})
    run = commlens.load(tmp_path)
    assert run.report().steps.source == "optimizer"
    assert_steps_are_true(run)
    assert own[0] + own[1] == run.events["step"].to_list()


def test_a_rank_that_marks_no_step_has_those_of_the_one_that_does(record):
    assert_steps_are_true(commlens.load(record(train(marking=[0]))))


@pytest.mark.smoke
def test_exports_and_windows_have_the_same_steps(record, tmp_path, monkeypatch):
    def job(rank):
        weight = nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight])
        for _ in range(100):
            (2 * weight).sum().backward()
            for _ in range(4):
                dist.all_reduce(weight.grad)
            optimizer.step()

    directory, truth = record(job), [number // 4 for number in range(400)] * 2
    commlens_cli("export", directory, "--format", "parquet", "-o", tmp_path / "events")
    assert pl.read_parquet(tmp_path / "events")["step"].to_list() == truth
    assert commlens.load(tmp_path / "events").report().steps.count == 100
    monkeypatch.setattr(event_steps, "_WINDOW_EVENTS", 150)
    assert commlens.load(directory, lazy=True).events["step"].to_list() == truth


def test_ops_in_which_no_steps_are_found_have_none(run_job, tmp_path):
    def job(rank):
        dist.barrier()
        dist.all_reduce(torch.ones(1))
        return [event.step for event in commlens.events()]

    assert run_job(job, 2, {"COMMLENS_DIR": tmp_path}) == [[None, None]] * 2
    assert commlens.load(tmp_path).events["step"].null_count() == 4
