"""The steps that are found in jobs that mark none."""

import json
import re
import time
from functools import partial

import polars as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile, record_function

import commlens
from commlens.views.terminal import report_text
from support.cli import commlens_cli
from support.slow_jobs import Layers, train

pytestmark = pytest.mark.timed

STEPS = 12


def loss_of(model):
    return model(torch.ones(2, 64)).sum()


def ddp():
    return DistributedDataParallel(Layers(2, seconds=0.03))


def an_optimizer_for_each_layer(rank):
    model = ddp()
    first, second = model.module.layers
    optimizers = torch.optim.SGD(first.parameters()), torch.optim.AdamW(second.parameters())
    for _ in range(STEPS):
        loss_of(model).backward()
        for optimizer in optimizers:
            dist.all_reduce(torch.ones(1))  # a norm to clip by
            optimizer.step()


def optimizers_that_take_turns(rank):
    models = ddp(), ddp()
    optimizers = [torch.optim.SGD(model.parameters()) for model in models]
    for _ in range(STEPS):
        for model, optimizer in zip(models, optimizers, strict=True):
            loss_of(model).backward()
            optimizer.step()


def a_sharded_optimizer(rank):
    model = ddp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    for _ in range(STEPS):
        loss_of(model).backward()
        optimizer.step()


def an_optimizer_with_a_closure(rank):
    model = ddp()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(STEPS):
        optimizer.step(lambda: loss_of(model).backward())


def one_optimizer_for_each_layer_in_turn(rank):
    """As DeepSpeed's ZeRO-3 has it, which also makes autograd nodes between them."""
    model = ddp()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(STEPS):
        loss_of(model).backward()
        for parameter in model.parameters():
            optimizer.param_groups[0]["params"] = [parameter]
            optimizer.step()
            parameter.view(-1)


def gradients_without_autograd(rank):
    weight = nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([weight])
    for _ in range(STEPS):
        weight.grad = torch.ones(4)
        dist.all_reduce(weight.grad)
        optimizer.step()


def steps_that_a_scaler_skips(rank):
    model, scaler = ddp(), torch.amp.GradScaler("cpu", init_scale=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for step in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * (torch.inf if step in (0, 1, 7) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2 / 8


@pytest.mark.parametrize(
    "job",
    [
        an_optimizer_for_each_layer,
        optimizers_that_take_turns,
        a_sharded_optimizer,
        an_optimizer_with_a_closure,
        one_optimizer_for_each_layer_in_turn,
        gradients_without_autograd,
        steps_that_a_scaler_skips,
    ],
)
def test_the_optimizer_tells_the_steps(report_of, job):
    report = report_of(job)
    assert (report.steps.count, report.steps.source) == (STEPS, "optimizer"), report_text(report)


def compiled_optimizers(rank):
    """Returns what Dynamo made of them, and the weights."""
    from torch._dynamo.utils import counters

    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 8)))
    first, second = model.module
    optimizers = torch.optim.SGD(first.parameters()), torch.optim.Adam(second.parameters())
    step = torch.compile(lambda: [each.step() for each in optimizers], backend="eager")
    compiled = []
    for _ in range(STEPS):
        loss_of(model).backward()
        step()
        compiled.append(counters["frames"]["total"])
    made = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    return made, compiled[-1] - compiled[0], second.weight.tolist()


def test_compiled_optimizers_are_heard_and_compile_as_they_would(run_job, tmp_path):
    ours = run_job(compiled_optimizers, 2, {"COMMLENS_DIR": tmp_path})
    assert ours == run_job(compiled_optimizers, 2, {"COMMLENS_DISABLE": 1})
    steps = commlens.load(tmp_path).report().steps
    assert (steps.count, steps.source) == (STEPS, "optimizer")


@pytest.mark.parametrize("hook", ["0", "1"], ids=["with our rows", "stock"])
def test_a_trace_without_profiler_steps_has_its_optimizers(run_job, tmp_path, hook):
    def job(rank):
        with profile(record_shapes=True) as profiler:
            an_optimizer_for_each_layer(rank)
        profiler.export_chrome_trace(str(tmp_path / f"{rank}.json"))

    run_job(job, 2, {"COMMLENS_DISABLE": hook})
    steps = commlens.load(tmp_path).report().steps
    assert (steps.count, steps.source) == (STEPS, "optimizer")


def test_an_inference_job_has_a_step_for_each_batch_and_not_for_each_layer(report_of):
    def job(rank):
        for _ in range(STEPS):
            time.sleep(0.03)
            for _ in range(8):
                time.sleep(0.001)
                dist.all_reduce(torch.ones(64))
            dist.all_gather([torch.ones(8), torch.ones(8)], torch.ones(8))

    steps = report_of(job).steps
    assert (steps.count, steps.source) == (STEPS, "inferred")


def test_steps_that_are_only_a_guess_give_no_all_clear(report_of):
    def job(rank):
        for _ in range(4):
            time.sleep(0.03)
            dist.all_reduce(torch.ones(64))

    text = report_text(report_of(job))
    assert "the steps are only a guess" in text and "no straggler" not in text


def test_some_steps_can_be_chosen(record):
    def job(rank):
        slow = partial(time.sleep, 0.08)
        train(lambda step, _: rank == 1 and step >= 14 and slow(), layers=Layers(seconds=0.04))

    directory = record(job)

    def report(*options):
        return json.loads(commlens_cli("report", directory, "--json", *options).stdout)

    run, late = commlens.load(directory), report("--last", 6)
    assert re.search("Straggler: rank 1 is .*, from step 14 on", report_text(run.report()))
    assert late == report("--steps", "14-19") == run.report(steps=range(14, 99)).to_dict()
    assert (late["steps"]["count"], late["events"]) == (6, 6 * 4 * 2)
    assert late["slowdowns"][0]["cost_s"] == pytest.approx(0.08, rel=0.15)
    assert run.report(steps=range(3, 14)).stragglers == ()
    with pytest.raises(commlens.InputError, match="the run has only steps 0-19"):
        run.report(steps=range(30, 40))


def test_named_ranges_are_kept_but_cannot_crowd_out_the_events(run_job, tmp_path):
    def job(rank):
        with record_function("tokenize"):
            time.sleep(0.02)
        dist.all_reduce(torch.ones(1))
        with record_function("tokenize"):
            time.sleep(0.02)
        for _ in torch.utils.data.DataLoader(range(20_000), batch_size=None):
            pass

    run_job(job, 1, {"COMMLENS_DIR": tmp_path, "COMMLENS_BUFFER_MB": 1})
    run = commlens.load(tmp_path)
    lasted_ns = run.ranges.filter(name="tokenize").select(pl.col("end_ns") - pl.col("start_ns"))
    assert lasted_ns.min().item() >= 20_000_000
    assert len(run.events) == 1 and 1000 < len(run.ranges) < 5000
