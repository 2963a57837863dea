"""An op's stack, thread and purpose; and where `check` finds a stuck rank. On real Gloo ranks."""

import ctypes
import json
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import commlens
from support import cli, slow_jobs
from support.cli import innermost_line, source_of
from support.hung_jobs import FOR_EVER_S, STUCK_S
from support.ranks import wait_until


def lines_by_purpose(events):
    found = {}
    for event in events:
        found.setdefault(event.purpose, set()).add(source_of(event.user_site))
    return found


def test_ops_are_called_by_their_purpose(run_job, tmp_path):
    def job(rank):
        layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        model = DistributedDataParallel(layers, find_unused_parameters=True)
        loss = model(torch.ones(2, 4)).sum()
        loss.backward()
        dist.broadcast_object_list([rank])
        dist.barrier()
        tensor = distribute_tensor(torch.ones(4), dist.init_device_mesh("cpu", (2,)), [Shard(0)])
        dcp.save({"tensor": tensor}, checkpoint_id=tmp_path)
        return commlens.events()

    found = lines_by_purpose(run_job(job)[0])
    assert {purpose: [line[:14] for line in lines] for purpose, lines in found.items()} == {
        "ddp_setup": ["model = Distri"],
        "ddp_buffers": ["loss = model(t"],
        "ddp_bucket": ["loss.backward("],
        "ddp_unused": ["loss.backward("],
        "object": ["dist.broadcast"],
        None: ["dist.barrier()"],
        "dtensor": ["tensor = distr"],
        "checkpoint": ['dcp.save({"ten'],
    }


def test_fsdp_ops_have_their_module_and_every_table_has_the_stack(record, tmp_path):
    def job(rank):
        model = nn.Sequential()
        model.add_module("layers", nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
        model.add_module("head", nn.Linear(4, 4))
        for part in (*model.layers, model):
            fully_shard(part)
        model(torch.ones(2, 4)).sum().backward()

    directory = record(job)
    run = commlens.load(directory)
    assert set(run.events.select("purpose", "module", "thread").rows()) == {
        (purpose, module, "MainThread")
        for purpose in ("fsdp_unshard", "fsdp_reduce")
        for module in (None, "layers.0", "layers.1")
    }
    counts = {row.key: row.count for row in run.report(by="module").breakdown}
    assert counts == {None: 2, "layers.0": 3, "layers.1": 3}
    cli.commlens_cli("export", directory, "-o", tmp_path / "events.jsonl")
    first = json.loads((tmp_path / "events.jsonl").read_text().splitlines()[0])
    assert first["stack"] == run.events["stack"][0].to_list()
    assert f"{first['user_site']} job" in first["stack"][1:]


def test_a_thread_without_the_users_code_gets_the_line_that_started_it(run_job):
    def job(rank):
        thread = threading.Thread(target=dist.barrier, name="saver")
        thread.start()
        thread.join()
        return commlens.events()

    [event] = run_job(job)[0]
    assert (event.thread, event.site, source_of(event.user_site)) == (
        "saver",
        None,
        "thread.start()",
    )


def test_one_of_torchs_threads_gets_the_line_of_the_backward_pass(run_job):
    def job(rank):
        model = DistributedDataParallel(nn.Linear(64, 64))
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        for _ in range(5):
            time.sleep(0.05 * rank)
            model(torch.ones(2, 64)).sum().backward()
        return [event for event in commlens.events() if event.thread.startswith("pt_")]

    lines = lines_by_purpose(run_job(job)[0])
    assert lines == {"ddp_bucket": {"model(torch.ones(2, 64)).sum().backward()"}}


class StuckSamples(torch.utils.data.IterableDataset):
    def __iter__(self):
        time.sleep(FOR_EVER_S)  # in the loader
        yield 0


def in_the_loader():
    next(iter(torch.utils.data.DataLoader(StuckSamples())))


def with_the_gil():
    ctypes.PyDLL(None).sleep(FOR_EVER_S)  # with the gil


def on_a_lock():
    lock = threading.Lock()
    with lock:
        lock.acquire()  # on a lock


def in_a_busy_loop():
    while True:
        sum(range(3000))
        sorted(range(3000))


@pytest.mark.smoke
@pytest.mark.parametrize("stick", [in_the_loader, with_the_gil, on_a_lock, in_a_busy_loop])
def test_a_stuck_rank_is_shown_where_it_is_live_and_after_a_kill(start, stick):
    def program(rank):
        def before(step, _):
            if (rank, step) == (1, 3):
                stick()

        with commlens.region("training"):
            slow_jobs.train(before, layers=slow_jobs.Layers(count=1, seconds=0), steps=5)

    job = start(program)
    live = job.finding(lambda found: found.stacks and found.stacks[0].for_s > 1.2)
    job.kill()
    for finding in (live, *job.findings()):
        [stack] = finding.stacks
        assert (stack.ranks, stack.thread, finding.step, finding.region) == (
            (1,),
            "MainThread",
            3,
            "training",
        )
        assert stack.for_s == pytest.approx(finding.waited_s, abs=0.5)
        if stick is in_a_busy_loop:
            assert stack.frames[0].endswith(" in_a_busy_loop")
        else:
            assert innermost_line(stack).endswith(stick.__name__.replace("_", " "))
        assert "(a DDP bucket) at slow_jobs.py:" in finding.message


def test_a_rank_stuck_after_its_last_op(start, tmp_path):
    job = start(lambda rank: on_a_lock() if rank == 1 else os._exit(0))
    finding = job.finding()
    assert (finding.kind, finding.suspected, finding.ranks) == ("stuck", True, (1,))
    for command in (["check"], ["top", "--once"]):
        text = cli.commlens_cli(*command, tmp_path, "--stuck-after", STUCK_S, status=None).stdout
        assert "Stack:       rank 1, MainThread, for " in text and " on_a_lock\n" in text
    job.kill()
    [finding] = job.findings()
    assert (finding.kind, innermost_line(finding.stacks[0])[-9:]) == ("dead", "on a lock")


def test_ranks_with_the_same_stack_are_shown_once(start, tmp_path):
    job = start(lambda rank: in_the_loader() if rank == 1 else dist.barrier(), size=4)
    job.finding(lambda found: found.waited_s > 1 and len(found.waiting) == 3)
    check = json.loads(
        cli.commlens_cli("check", tmp_path, "--stacks", "--json", status=None).stdout
    )
    assert [each["ranks"] for each in check["stacks"]] == [[1], [0, 2, 3]]
    assert [each["pid"] for each in check["processes"]] == [each.pid for each in job.processes]


def test_a_job_that_stands_still_outside_any_op_gets_its_stacks(start, tmp_path):
    start(lambda rank: on_a_lock())

    def still():
        return (
            len(list(tmp_path.glob("rank-*"))) == 3
            and (check := commlens.load(tmp_path).check(1)).idle_s
            and check
        )

    check = wait_until(still)
    assert (check.findings, [each.ranks for each in check.stacks]) == ((), [(0, 1, 2)])
