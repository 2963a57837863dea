"""Jobs with one slow rank on the emulated GPU, and their healthy twins.

Steps are long beside what the hosts do, and costs are compared with the planned times of kernels.
"""

import ctypes
import dataclasses
import importlib.util
import os
import sys
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist

import commlens
from commlens import unseen
from support import emulator
from support.drawn_gpu_jobs import SIZE, GpuJob
from support.emulator import MS
from support.gpu_training import WARM_UP, Trainer, record, start_on_gpus

pytestmark = [pytest.mark.timed, pytest.mark.usefixtures("emulated")]

STRAGGLER, SLOWNESS, STEPS, COMPUTE_S = 1, 0.5, 12, 0.2
SLOW_GPU = GpuJob(fault="slow_gpu", rank=STRAGGLER, size=SLOWNESS, steps=STEPS, compute_s=COMPUTE_S)
IN_STEP = {"sync": "item_after_optimizer"}
SHAPES = {
    "loss_reduced_after_backward": IN_STEP | {"loss_reduced": "after_backward"},
    "tensor_parallel_on_one_queue": IN_STEP | {"layout": "tp", "queues": 1},
    "replicas_and_shards": {"layout": "hsdp"},
    "accumulation_with_blocking_copies": {"microbatches": 4, "sync": "blocking_copy"},
}


def report_of(program, records, **env):
    with start_on_gpus(program, records, **env) as (_, results):
        results()
    return commlens.load(records).report()


def slowdowns_of(report):
    """Without those that a busy machine adds, which are real but not the job's."""
    return [
        each
        for each in report.slowdowns
        if not (each.causes and each.causes[0].cause == "cpu_contention")
    ]


def assert_slow_gpu(report):
    assert [(each.kind, each.ranks) for each in slowdowns_of(report)] == [("rank", (STRAGGLER,))]
    [slowdown] = slowdowns_of(report)
    assert slowdown.cost_s == pytest.approx(SLOWNESS * COMPUTE_S, rel=0.15)
    assert set(slowdown.steps) >= set(range(WARM_UP, STEPS - 1))
    shares = Counter()
    for each in slowdown.causes:
        shares[each.cause] += each.share
    assert shares["device"] > 0.75 * (1 - shares["cpu_contention"]), shares
    assert "data" not in shares and not report.data_loading


def assert_healthy(report):
    assert (slowdowns_of(report), report.findings, report.data_loading) == ([], (), None)
    assert report.judged_steps > 0


@pytest.mark.parametrize("shape", SHAPES)
def test_a_slow_gpu_is_named_alone_with_its_whole_cost(tmp_path, shape):
    record(dataclasses.replace(SLOW_GPU, **SHAPES[shape]), tmp_path)
    assert_slow_gpu(commlens.load(tmp_path).report())


@pytest.mark.parametrize("shape", SHAPES)
def test_the_healthy_twin_has_no_slowdown(tmp_path, shape):
    record(dataclasses.replace(SLOW_GPU, fault=None, **SHAPES[shape]), tmp_path)
    assert_healthy(commlens.load(tmp_path).report())


def test_a_stream_that_stands_behind_a_slow_link_in_one_queue_is_not_a_slow_gpu(tmp_path):
    changes = {"fault": "slow_link", "link_dimension": "replicate", "layout": "hsdp", "queues": 1}
    record(job := dataclasses.replace(SLOW_GPU, **changes), tmp_path)
    slowdowns = slowdowns_of(commlens.load(tmp_path).report())
    assert [(each.kind, each.ranks) for each in slowdowns] == [("link", job.link)]


def kernel(share):
    torch.cuda._sleep(int(share * COMPUTE_S * 1000 * MS))


def under_accelerate(rank, slowness):
    """Its loader copies each batch to the GPU, and so waits there for the kernels before it."""
    from accelerate import Accelerator

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(SIZE))
    emulator.set_slowness(1 + slowness * (rank == STRAGGLER))
    accelerator, model = Accelerator(gradient_accumulation_steps=4), torch.nn.Linear(16, 16)
    loader = torch.utils.data.DataLoader(torch.zeros(4 * SIZE * STEPS, 16))
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(batch).sum()
            kernel(1 / 4)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(("slowness", "check"), [(SLOWNESS, assert_slow_gpu), (0, assert_healthy)])
def test_a_loader_that_waits_for_the_gpu_is_not_blamed(tmp_path, slowness, check):
    if not importlib.util.find_spec("accelerate"):
        pytest.skip("accelerate is not installed")
    program = partial(under_accelerate, slowness=slowness)
    check(report_of(program, tmp_path, HF_HUB_DISABLE_TELEMETRY=1))


def test_a_host_that_reads_a_value_before_its_op_waits_for_the_gpu(tmp_path):
    def program(rank):
        emulator.set_slowness(1 + SLOWNESS * (rank == STRAGGLER))
        loss = emulator.ones(1)
        for _ in range(STEPS):
            kernel(1)
            loss.item()
            dist.all_reduce(loss)
            emulator.optimizer_step()
        torch.cuda.synchronize()

    assert_slow_gpu(report_of(program, tmp_path))


def test_the_step_is_the_gpus_where_only_some_hosts_run_ahead(tmp_path):
    def program(rank):
        for _ in range(STEPS):
            kernel(1 / 2)
            emulator.all_reduce()
            if rank == 0:  # as when it alone logs the loss
                torch.cuda.synchronize()
            emulator.optimizer_step()
        torch.cuda.synchronize()

    assert report_of(program, tmp_path).steps.median_s == pytest.approx(COMPUTE_S / 2, rel=0.15)


def test_hosts_that_wait_for_a_hidden_loader_on_gloo_lose_the_job_nothing(tmp_path):
    job = dataclasses.replace(SLOW_GPU, layout="fsdp", fault="slow_loader", hidden=True, size=0.8)

    def program(rank):
        hosts = dist.new_group(backend="gloo")
        Trainer(job, rank).train(after_step=lambda: dist.all_reduce(torch.ones(1), group=hosts))

    assert_healthy(report_of(program, tmp_path))


# Each is called on all ranks, and gives a function with which the `members` meet.


def by_pynccl(rank, members, scratch):
    """NCCL's C interface on the current stream, from a module with the name of vLLM's."""
    name = "vllm.distributed.device_communicators.pynccl"
    (module := scratch / f"site-{rank}/{name.replace('.', '/')}.py").parent.mkdir(parents=True)
    module.touch()
    sys.path.insert(0, str(scratch / f"site-{rank}"))
    importlib.import_module(name)

    class UniqueId(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_byte * 128),)

    nccl, own, communicator = ctypes.CDLL(None), UniqueId(), ctypes.c_void_p()
    assert nccl.ncclGetUniqueId(ctypes.byref(own)) == 0
    dist.broadcast_object_list(shared := [bytes(own)])
    if rank in members:
        unique_id = UniqueId.from_buffer_copy(shared[0])
        assert nccl.ncclCommInitRank(ctypes.byref(communicator), len(members), unique_id, rank) == 0
    values, float32, add = emulator.ones(4), 7, 0

    def meet():
        address, count = ctypes.c_void_p(values.data_ptr()), ctypes.c_size_t(len(values))
        assert nccl.ncclAllReduce(address, address, count, float32, add, communicator, None) == 0

    return meet


def by_graph(rank, members, scratch):
    group, values, graph = dist.new_group(members), emulator.ones(4), torch.cuda.CUDAGraph()
    if rank in members:
        dist.all_reduce(values, group=group)
        with torch.cuda.graph(graph):
            dist.all_reduce(values, group=group)
    return lambda: (graph.replay(), values)  # which must outlive the graph


def by_bare_backend(rank, members, scratch):
    store = dist.FileStore(str(scratch / "store"))
    backend = rank in members and dist.ProcessGroupGloo(store, rank, len(members))

    def meet():
        torch.cuda.synchronize()
        backend.allreduce([torch.ones(1)]).wait()

    return meet


def by_store(rank, members, scratch):
    store, steps = dist.FileStore(str(scratch / "store")), iter(range(STEPS))

    def meet():
        torch.cuda.synchronize()
        step = next(steps)
        store.set(f"{step}/{rank}", "")
        store.wait([f"{step}/{member}" for member in members])

    return meet


MEETINGS = {
    "pynccl": by_pynccl,
    unseen.GRAPHS: by_graph,
    unseen.BARE_BACKEND: by_bare_backend,
    unseen.STORE: by_store,
}


@pytest.mark.parametrize("members", [[0, 1, 2, 3], [0, 1]], ids=["all", "two"])
@pytest.mark.parametrize("way", MEETINGS)
def test_ranks_that_wait_unseen_are_not_blamed_and_there_is_no_all_clear(tmp_path, way, members):
    def program(rank):
        emulator.set_slowness(2 if rank == STRAGGLER else 1)
        meet = MEETINGS[way](rank, members, tmp_path)
        for _ in range(STEPS):
            kernel(1 / 4)
            if rank in members:
                meet()
            emulator.all_reduce()
            emulator.optimizer_step()
        torch.cuda.synchronize()

    report = report_of(program, tmp_path / "records")
    assert way in (report.doubt or "")
    assert {rank for each in slowdowns_of(report) for rank in each.ranks} <= {STRAGGLER}
