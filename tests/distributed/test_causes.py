"""Why a rank of a real Gloo job is late."""

import gc
import re
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import commlens
from commlens.views.terminal import report_text
from support import caused_jobs, slow_jobs
from support.caused_jobs import KINDS, Injection
from support.cli import source_of

pytestmark = pytest.mark.timed


def job(*injections, steps=12, **options):
    return partial(caused_jobs.job, injections=injections, steps=steps, **options)


@pytest.mark.parametrize("kind", ["loader", "python", "gil", "gc", "compile", "contention"])
def test_the_cause_is_the_injected_one(report_of, kind):
    report = report_of(job(Injection(kind, 0.08, depth=30)))
    text = report_text(report)
    first = next(each for each in report.slowdowns if each.ranks == (1,)).causes[0]
    cause, function = KINDS[kind]
    assert (first.cause, first.share > 0.6) == (cause, True), text
    assert function in (None, first.function) and first.text in text
    assert (first.thread, report.data_loading) == ("helper" if kind == "gil" else None, None)


@pytest.mark.smoke
def test_two_causes_have_their_shares_and_their_lines(report_of):
    report = report_of(job(Injection("sleep", 0.03), Injection("loader", 0.07), steps=16))
    causes = report.to_dict()["slowdowns"][0]["causes"]
    assert [each["function"] for each in causes] == ["decode", "log_slowly"]
    assert [each["share"] for each in causes] == pytest.approx([0.7, 0.3], abs=0.12)
    assert source_of(causes[0]["site"]) == "time.sleep(seconds)"
    assert "% of that is in the data loader, in decode (caused_jobs.py:" in report_text(report)


@pytest.mark.smoke
def test_a_loader_that_is_slow_on_every_rank_gets_a_line(report_of):
    report = report_of(job(Injection("loader", 0.05), slow_ranks=(0, 1)))
    assert not report.stragglers and report.data_loading.function == "decode"
    assert report.data_loading.time_s == pytest.approx(0.05, rel=0.25)
    said = r"of each step in the data loader\. .*\n  Cause: .* in decode "
    assert re.search(said, report_text(report))


def test_a_slow_block_of_a_sharded_model_is_named(report_of):
    def attend(seconds):
        time.sleep(seconds)

    class Block(nn.Linear):
        def forward(self, tensor):
            attend(self.seconds)
            return super().forward(tensor)

    def sharded(rank):
        model = nn.Sequential()
        model.add_module("layers", nn.Sequential(*(Block(8, 8) for _ in range(4))))
        for index, block in enumerate(model.layers):
            block.seconds = 0.06 if (rank, index) == (1, 2) else 0.01
            fully_shard(block)
        optimizer = torch.optim.SGD(fully_shard(model).parameters())
        for _ in range(12):
            model(torch.ones(2, 8)).sum().backward()
            optimizer.step()

    slowdown = report_of(sharded).slowdowns[0]
    assert (slowdown.causes[0].function, slowdown.causes[0].module) == ("attend", "layers.2")
    assert (
        "in module layers.2" in slowdown.message and "the unshard of layers.3" in slowdown.message
    )


def test_too_few_samples_are_said_to_be(report_of):
    def brief(rank):
        for _ in range(6):
            time.sleep(0.002 + 0.012 * rank)
            dist.all_reduce(torch.ones(1))
            commlens.step()

    slowdown = next(each for each in report_of(brief).slowdowns if each.ranks)
    assert slowdown.causes == () and slowdown.message.endswith("too few samples to say why.")


def test_collections_are_named_though_they_are_too_brief_for_samples(report_of):
    class Cycle:
        def __init__(self, seconds):
            self.itself, self.seconds = self, seconds

        def __del__(self):
            time.sleep(self.seconds)

    def brief(rank):
        gc.freeze()
        for _ in range(6):
            Cycle(0.002 + 0.015 * rank)
            gc.collect()
            dist.all_reduce(torch.ones(1))
            commlens.step()

    slowdown = next(each for each in report_of(brief).slowdowns if each.ranks)
    assert [each.cause for each in slowdown.causes] == ["gc"], slowdown.message


def test_without_the_sampler_the_report_says_so_once_and_the_ranges_still_tell(run_job, tmp_path):
    run_job(job(Injection("loader")), 2, {"COMMLENS_DIR": tmp_path, "COMMLENS_SAMPLER": 0})
    report = commlens.load(tmp_path).report()
    assert report_text(report).count("sampler was off on ranks 0-1") == 1
    assert [(each.cause, each.site) for each in report.slowdowns[0].causes] == [("data", None)]


def test_a_loaded_run_needs_its_files_no_more(record):
    directory = record(partial(slow_jobs.slow_loader, cause=True, steps=8))
    run, lazily = commlens.load(directory), commlens.load(directory, lazy=True).report()
    for path in directory.iterdir():
        path.unlink()
    assert run.report().slowdowns[0].causes == lazily.slowdowns[0].causes != ()
