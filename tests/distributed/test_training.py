"""Real training jobs: DDP, FSDP2, DTensor, pipelines and compiled code."""

import collections
import inspect

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Shard

import commlens
from support import training
from support.training import STEPS, train_ddp, train_fsdp, train_pipeline


@pytest.mark.parametrize("train", [train_ddp, train_fsdp, train_pipeline])
def test_weights_are_bit_identical_with_and_without_commlens(run_job, train, tmp_path):
    recorded = run_job(train, 2, {"COMMLENS_DIR": tmp_path})
    plain = run_job(train, 2, {"COMMLENS_DISABLE": 1})
    assert [weights for weights, _ in recorded] == [weights for weights, _ in plain]
    assert [events for _, events in plain] == [[], []]
    for _, events in recorded:
        assert {event.status for event in events} == {"ok"}
        assert {event.step for event in events} == set(range(STEPS))
        assert all(event.site.startswith(training.__file__) for event in events)
    assert commlens.load(tmp_path).report().steps.count == STEPS


def test_ddp_backward_gives_each_bucket_once(run_job):
    source, first_line = inspect.getsourcelines(train_ddp)
    ours, theirs = (events for _, events in run_job(train_ddp))
    assert [(e.seq, e.op, e.bytes) for e in ours] == [(e.seq, e.op, e.bytes) for e in theirs]
    assert [event.seq for event in ours] == list(range(1, len(ours) + 1))

    buckets = [event for event in ours if event.op == "all_reduce" and event.step == STEPS - 1]
    assert len(buckets) > 1
    assert sum(event.bytes for event in buckets) == 2 * (64 * 64 + 64) * 4
    assert {event.site for event in buckets} == {
        f"{training.__file__}:{first_line + len(source) - 1}"
    }


def test_fsdp_reduce_scatters_are_called_that(run_job):
    _, events = run_job(train_fsdp)[0]
    last_step = collections.Counter(event.op for event in events if event.step == STEPS - 1)
    assert last_step == {"all_gather": 4, "reduce_scatter": 2}
    assert {event.bytes for event in events} == {(64 * 64 + 64) * 4}


def test_dtensor_on_a_mesh(run_job):
    def job(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        partial = torch.distributed.tensor.DTensor.from_local(
            torch.ones(8), mesh["dp"], [Partial()]
        )
        assert partial.redistribute(placements=[Shard(0)]).to_local().tolist() == [2.0] * 4
        return commlens.events()

    events = [event for [event] in run_job(job, 4)]
    assert {(e.op, e.group, e.group_size, e.bytes, e.status) for e in events} == {
        ("reduce_scatter", "mesh_dp", 2, 32, "ok")
    }
    assert events[0].group_id == events[2].group_id != events[1].group_id == events[3].group_id


def test_a_pipelines_sends_match_its_recvs(run_job):
    (_, first), (_, second) = run_job(train_pipeline)

    def messages(events, op):
        return [(event.seq, event.tag, event.bytes) for event in events if event.op == op]

    assert len(messages(first, "send")) >= 4 * STEPS
    assert messages(first, "send") == messages(second, "recv")
    assert messages(first, "recv") == messages(second, "send")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_functional_collectives_eager_and_compiled(run_job, backend):
    def job(rank):
        def collectives(tensor):
            with commlens.region("traced"):
                tensor = functional.all_reduce(tensor, "sum", dist.group.WORLD)
            return functional.all_gather_tensor(tensor, 0, dist.group.WORLD)

        compiled = torch.compile(collectives, backend=backend, fullgraph=True)
        results = [function(torch.ones(4)).tolist() for function in (collectives, compiled)]
        return results, commlens.events()

    for results, events in run_job(job):
        assert results == [[2.0] * 8] * 2
        fields = [(event.op, event.bytes, event.status) for event in events]
        assert fields == [("all_reduce", 16, "ok"), ("all_gather", 32, "ok")] * 2
        assert all(event.site.startswith(__file__) for event in events), events


def test_meta_and_fake_tensors_are_not_communication(run_job):
    def job(rank):
        if rank == 0:
            dist.all_reduce(torch.ones(4, device="meta"))
            with torch._subclasses.FakeTensorMode():
                dist.all_reduce(torch.ones(4))
        dist.barrier()
        return [(event.op, event.seq) for event in commlens.events()]

    assert run_job(job) == [[("barrier", 1)]] * 2
