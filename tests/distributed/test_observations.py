"""What the record has beside the ops: phases, steps' summaries, exceptions and unseen libraries."""

import importlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import commlens
from support.cli import source_of
from support.unseen import unseen_ways

PARAMETER_BYTES = 4 * (8 * 8 + 8)


def sharded(model, *, root_has_parameters):
    mesh = dist.init_device_mesh("cpu", (2,))
    for part in (*model[root_has_parameters:], model):
        fully_shard(part, mesh=mesh)
    return model


class Checkpointed(nn.Sequential):
    def forward(self, values):
        return checkpoint(self[1], self[0](values), use_reentrant=True)


WRAPPERS = {
    "ddp": (DistributedDataParallel, False),
    "fsdp2": (lambda model: sharded(model, root_has_parameters=True), False),
    "fsdp2 with an empty root": (lambda model: sharded(model, root_has_parameters=False), True),
    "nested backward": (lambda model: Checkpointed(*model), True),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_each_step_has_its_four_phases(run_job, tmp_path, kind):
    def job(rank):
        model = WRAPPERS[kind][0](nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
        optimizer, inside = torch.optim.SGD(model.parameters()), []

        def note(*_):
            inside.append(time.monotonic_ns())

        model.register_forward_pre_hook(note) if kind == "nested backward" else None
        optimizer.register_step_pre_hook(note)
        for batch in torch.utils.data.DataLoader(
            torch.ones(3, 8), collate_fn=lambda rows: note() or rows[0]
        ):
            loss = model(batch).sum()
            loss.register_hook(note)
            loss.backward()
            optimizer.step()
        return inside

    inside = run_job(job, env={"COMMLENS_DIR": tmp_path})[0]
    phases = commlens.load(tmp_path).phases.filter(rank=0).head(12)
    names = "data", "forward", "backward", "optimizer"
    assert phases.select("optimizer_step", "phase", "implied").rows() == [
        (step, name, name == "forward" and WRAPPERS[kind][1]) for step in range(3) for name in names
    ]
    assert (phases["end_ns"] <= phases["start_ns"].shift(-1)).all()
    assert phases["device_start_ns"].null_count() == 12
    noted = phases if kind == "nested backward" else phases.remove(phase="forward")
    for (start_ns, end_ns), at_ns in zip(noted["start_ns", "end_ns"].rows(), inside, strict=True):
        assert start_ns <= at_ns <= end_ns


def test_a_steps_summary_has_what_was_updated_and_what_was_reduced(run_job, tmp_path):
    def job(rank):
        used, unused = nn.Linear(8, 8), nn.Linear(8, 8)
        optimizer = torch.optim.SGD([*used.parameters(), *unused.parameters()])
        for step in range(3):
            used(torch.ones(8)).sum().backward()
            time.sleep(0.02 * rank)
            for parameter in list(used.parameters())[:step]:
                dist.all_reduce(parameter.grad)
            dist.broadcast(torch.ones(1), 0)
            optimizer.step()

    run_job(job, env={"COMMLENS_DIR": tmp_path})
    run = commlens.load(tmp_path)
    steps, events = run.optimizer_steps.filter(rank=0), run.events.filter(rank=0)
    assert steps["updated_bytes", "events", "bytes", "reduced_bytes"].rows() == [
        (PARAMETER_BYTES, count, 4 + reduced, reduced)
        for count, reduced in [(1, 0), (2, 256), (3, PARAMETER_BYTES)]
    ]
    blocked_ns = events["blocked_end_ns"] - events["blocked_start_ns"]
    assert steps["blocked_ns"].to_list() == [
        blocked_ns[a:b].sum() for a, b in [(0, 1), (1, 3), (3, 6)]
    ]


def test_an_op_has_the_exception_that_its_thread_is_handling_but_never_its_message(
    run_job, tmp_path
):
    def load_batch():
        return {}["a secret"]

    def multiply():
        return nn.Linear(2, 2)(torch.ones(3))

    def job(rank):
        for fail in (int, load_batch, multiply, int):
            try:
                try:
                    fail()
                finally:
                    dist.barrier()
            except (KeyError, RuntimeError):
                pass

    run_job(job, env={"COMMLENS_DIR": tmp_path})
    events = commlens.load(tmp_path).events.filter(rank=0)
    assert [
        (kind, site and source_of(site))
        for kind, site in events["exception_type", "exception_site"].rows()
    ] == [
        (None, None),
        ("KeyError", 'return {}["a secret"]'),
        ("RuntimeError", "return nn.Linear(2, 2)(torch.ones(3))"),
        (None, None),
    ]
    assert not any(b"a secret" in path.read_bytes() for path in tmp_path.iterdir())


def test_the_report_names_a_library_that_communicates_unseen_only_if_it_loads(run_job, tmp_path):
    (package := tmp_path / "site/deep_ep").mkdir(parents=True)
    (package / "__init__.py").write_text("from . import buffer\n")
    (package / "buffer.py").touch()

    def job(rank):
        dist.barrier()
        with pytest.raises(ImportError):
            importlib.import_module("horovod.torch")
        if rank == 1:
            sys.path.append(str(package.parent))
            importlib.import_module("deep_ep")

    run_job(job, env={"COMMLENS_DIR": tmp_path / "records"})
    warnings = commlens.load(tmp_path / "records").report().warnings
    [warning] = [each for each in warnings if "bypasses" in each]
    assert warning.endswith("In use on rank 1: DeepEP")


def test_a_call_on_a_bare_backend_is_noted_and_then_costs_nothing(run_job, tmp_path):
    def job(rank):
        dist.new_group().barrier().wait()
        alone = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
        alone.barrier().wait()
        values = torch.ones(2)
        if rank < 2:
            bare = dist.ProcessGroupGloo(dist.FileStore(str(tmp_path / "store"), 2), rank, 2)
            if rank == 0:
                bare.allreduce([values]).wait()
            else:
                dist.all_reduce(values, group=bare)
        dist.barrier()
        return values.tolist(), unseen_ways(), "send" in vars(dist.ProcessGroupGloo)

    noted = ([2, 2], ("a bare backend",), False)
    assert run_job(job, 3) == [noted, noted, ([1, 1], (), True)]


def test_a_store_is_noted_only_if_a_thread_waits_in_it_between_its_ops(run_job):
    def job(rank):
        store, noted = dist.group.WORLD.get_group_store(), []
        store.set("key", "value")
        for _ in range(3):  # set-up
            dist.barrier()
            assert [store.get("key") for _ in range(10)] == [b"value"] * 10
        with ThreadPoolExecutor(1) as heartbeat:
            for step in range(12):
                dist.barrier()
                dist.distributed_c10d._store_based_barrier(rank, store, str(step), 2, store.timeout)
                heartbeat.submit(lambda: store.wait(["key"])).result()
        noted.append(unseen_ways())
        for _ in range(10):
            if rank == 0:  # on a GPU, DDP's ops are launched by autograd's thread
                torch.ones(1, requires_grad=True).backward()
            store.wait(["key"])
        return [*noted, unseen_ways()], "get" in vars(dist.PrefixStore)

    assert run_job(job) == [([(), ("a store",)], False), ([(), ()], True)]


def test_an_op_tracks_grad_only_on_a_parameter_outside_no_grad(run_job, tmp_path):
    def job(rank):
        weight = nn.Parameter(torch.ones(2))
        for tensor, grad in ((weight, True), (weight, False), (weight.data, True), (weight, True)):
            with torch.set_grad_enabled(grad):
                dist.broadcast(tensor, 0)

    run_job(job, env={"COMMLENS_DIR": tmp_path})
    events = commlens.load(tmp_path).events.filter(rank=0)
    assert events["tracks_grad"].to_list() == [True, False, False, True]
