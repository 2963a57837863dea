"""Jobs that exit 0 with wrong weights, and healthy ones that look like them.

Each takes its rank and a device, and runs on two ranks. benchmarks/hangs.py repeats them.
"""

import contextlib
import random
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import commlens
from commlens.views.diagnosis import check_text
from support import emulator
from support.cli import source_of

STEPS, WIDTH = 10, 32


def layers(device, count=2):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, device=device) for _ in range(count)))


def train(model, parameters, device, before=None, between=None, after=None, optimizer=None):
    """The three functions take the step, and run around the passes and the optimizer's step."""
    optimizer = optimizer or torch.optim.SGD(parameters, lr=1e-3)
    for step in range(STEPS):
        optimizer.zero_grad()
        with (before and before(step)) or contextlib.nullcontext():
            loss = model(torch.ones(4, WIDTH, device=device)).sum()
            loss.backward()
        if not (between and between(step)):
            optimizer.step()  # updates
        dist.all_reduce(loss.detach().float())
        if after:
            after(step)


def reduce_each(parameters):
    for parameter in parameters:
        dist.all_reduce(parameter.grad)


def asynchronous(waits):
    def job(rank, device):
        model = layers(device)

        def average(_):
            if device != "cpu":
                torch.cuda._sleep(20 * emulator.MS * rank)
            works = [dist.all_reduce(p.grad, async_op=True) for p in model.parameters()]  # launches
            for work in works[waits]:
                work.wait()

        train(model, model.parameters(), device, between=average)

    return job


def metric(waits):
    def job(rank, device):
        model, works = DistributedDataParallel(layers(device)), []

        def log(step):
            works.append(dist.all_reduce(torch.ones(2, device=device), async_op=True))  # a metric
            if step % 5 == 4:
                for work in works if waits else ():
                    work.wait()
                works.clear()

        train(model, model.parameters(), device, after=log)
        dist.barrier()

    return job


def layer_drop(is_shared):
    def job(rank, device):
        class Dropping(nn.Sequential):
            def forward(self, values):
                dropped = chance.randrange(len(self))
                for index, layer in enumerate(self):
                    values = values if index == dropped else layer(values)  # drops
                return values

        chance, model = random.Random(0 if is_shared else rank), Dropping(*layers(device, 5))
        for part in (*model, model):
            fully_shard(part, mesh=dist.init_device_mesh(device, (2,)))
        train(model, model.parameters(), device)

    return job


def bucket_beside_own_op(rank, device):
    model = DistributedDataParallel(nn.Linear(WIDTH, WIDTH, bias=False, device=device))
    for step in range(4):
        loss = model(torch.ones(WIDTH, device=device)).sum()
        if (rank, step) == (1, 3):
            dist.all_reduce(torch.ones(WIDTH * WIDTH, device=device))  # of its own
        else:
            loss.backward()


def unfrozen(rebuilds=False, microbatches=1):
    def job(rank, device):
        module = layers(device)
        module[0].requires_grad_(False)
        models = [DistributedDataParallel(module)]

        def unfreeze(step):
            if step == 6:
                module.requires_grad_(True)
                if rebuilds:
                    models.clear()
                    models.append(DistributedDataParallel(module))
            for _ in range(microbatches - 1):
                models[0](torch.ones(WIDTH, device=device)).sum().backward()

        train(lambda batch: models[0](batch), module.parameters(), device, unfreeze)

    return job


def head_outside_ddp(remedy=None):
    def job(rank, device):
        both = layers(device)
        if remedy == "ignored":
            names = ["1.weight", "1.bias"]
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(both, names)
            model = DistributedDataParallel(both)
        else:
            model = nn.Sequential(DistributedDataParallel(both[0]), both[1])
        between = lambda _: reduce_each(both[1].parameters() if remedy == "by hand" else ())  # noqa: E731
        train(model, both.parameters(), device, between=between)

    return job


def bypassed(by_hand):
    def job(rank, device):
        model = DistributedDataParallel(layers(device))
        between = lambda _: reduce_each(model.parameters() if by_hand else ())  # noqa: E731
        train(model.module, model.parameters(), device, between=between)

    return job


def stepped_under_no_sync(rank, device):
    model = DistributedDataParallel(layers(device))
    train(model, model.parameters(), device, lambda step: model.no_sync() if step == 4 else None)


def sharded(with_root):
    def job(rank, device):
        model = layers(device)
        for part in (model[0], model)[: 1 + with_root]:
            fully_shard(part, mesh=dist.init_device_mesh(device, (2,)))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
        train(model, None, device, optimizer=optimizer)

    return job


def by_hand_with_a_later_group(rank, device):
    model = layers(device)
    model[0].requires_grad_(False)
    reduced = list(model[1].parameters())
    before = lambda step: model.requires_grad_(True) and None if step == 4 else None  # noqa: E731
    train(model, model.parameters(), device, before, lambda _: reduce_each(reduced))


def skipping(ranks):
    def job(rank, device):
        model = DistributedDataParallel(layers(device))
        train(model, model.parameters(), device, between=lambda step: step == 5 and rank in ranks)

    return job


def compressed(rank, device):
    model = DistributedDataParallel(layers(device))

    def keep_a_quarter(_, bucket):
        part = bucket.buffer()[: len(bucket.buffer()) // 4]
        future = dist.all_reduce(part, async_op=True).get_future()
        return future.then(lambda _: bucket.buffer())

    model.register_comm_hook(None, keep_a_quarter)
    train(model, model.parameters(), device)


def in_half_precision(rank, device):
    model = DistributedDataParallel(layers(device))
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, model.parameters(), device)


def post_local_sgd(rank, device):
    model, alone = DistributedDataParallel(layers(device)), dist.new_subgroups(1)[0]
    state = post_localSGD_hook.PostLocalSGDState(
        None, alone, 3, post_local_gradient_allreduce=False
    )
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    averager = PeriodicModelAverager(period=4, warmup_steps=3)
    after = lambda _: averager.average_parameters(model.parameters())  # noqa: E731
    train(model, model.parameters(), device, after=after)


def local_sgd_by_hand(rank, device):
    model = layers(device)

    def average(step):
        for parameter in model.parameters() if step % 4 == 3 else ():
            dist.all_reduce(parameter.data)

    train(model, model.parameters(), device, after=average)


def master_weights(rank, device):
    model = DistributedDataParallel(layers(device))
    masters = [each.detach().clone().requires_grad_() for each in model.parameters()]

    def copy(_):
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad, parameter.grad = parameter.grad, None

    train(model, masters, device, between=copy)


def zero_redundancy(rank, device):
    model = DistributedDataParallel(layers(device))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1e-3)
    train(model, None, device, optimizer=optimizer)


def tensor_parallel(rank, device):
    model = layers(device, 3)
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    parallelize_module(model, dist.init_device_mesh(device, (2,)), plan)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
    train(model, None, device, optimizer=optimizer)


def experts(rank, device):
    dense, expert = DistributedDataParallel(layers(device)), layers(device)

    def route(batch):
        dist.all_to_all_single(torch.empty_like(batch), batch)
        return expert(dense(batch))

    train(route, [*dense.parameters(), *expert.parameters()], device)


def stages_with_a_tied_weight(rank, device):
    stage = layers(device)

    def exchange(_):
        (dist.recv if rank else dist.send)(torch.ones(WIDTH, device=device), 1 - rank)
        dist.all_reduce(stage[rank].weight.grad)

    train(stage, stage.parameters(), device, between=exchange)


def two_optimizers(rank, device):
    model = DistributedDataParallel(layers(device))
    other = torch.optim.SGD(model.module[0].parameters(), lr=1e-3)
    between = lambda step: other.step() if step % 2 else None  # noqa: E731
    train(model, model.module[1].parameters(), device, between=between)


def temperature(rank, device):
    model = DistributedDataParallel(layers(device))
    scale = nn.Parameter(torch.ones((), device=device))
    train(lambda batch: model(batch) * scale, [*model.parameters(), scale], device)
    dist.all_gather([torch.ones(99, device=device)] * 2, torch.ones(99, device=device))


def never_wrapped(rank, device):
    model = layers(device)
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    train(model, model.parameters(), device)


def penalty_between_two_optimizers(rank, device):
    first, second = DistributedDataParallel(layers(device)), DistributedDataParallel(layers(device))
    other = torch.optim.SGD(second.parameters(), lr=1e-3)

    def penalise(_):
        other.step()
        values = torch.ones(2, device=device, requires_grad=True)
        torch.autograd.grad(values.square().sum(), values)

    train(nn.Sequential(first, second), first.parameters(), device, between=penalise)


def local_models_around_ddp(rank, device):
    module, probe = layers(device), layers(device, 1)
    train(module, module.parameters(), device)
    train(DistributedDataParallel(module), module.parameters(), device)
    train(probe, probe.parameters(), device)


def joined(rank, device):
    model = DistributedDataParallel(layers(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(2):
        with model.join():
            for _ in range(3 + 2 * rank):
                model(torch.ones(WIDTH, device=device)).sum().backward()
                optimizer.step()


def averaged_under_no_sync(rank, device):
    model = DistributedDataParallel(layers(device))

    def average(step):
        for parameter in model.parameters() if step % 4 == 3 else ():
            dist.all_reduce(parameter.data)

    train(model, model.parameters(), device, lambda _: model.no_sync(), after=average)


class Silent(NamedTuple):
    job: Callable[[int, str], None]
    field: str | None = None  # of its one finding
    step: int | None = None
    line: str | None = None  # a comment on a line that the text must name
    said: str = ""
    ranks: tuple[int, ...] = (0, 1)
    suspected: bool = False


SILENT = {
    "never waited for": Silent(asynchronous(slice(0)), "unwaited", 0, "launches", "call wait()"),
    "waited for": Silent(asynchronous(slice(None))),
    "metric dropped": Silent(metric(False), "unwaited", 1, "a metric", suspected=True),
    "metric waited for later": Silent(metric(True)),
    "layers dropped differently": Silent(layer_drop(False), "module", 0, "drops", "module ", ()),
    "layers dropped alike": Silent(layer_drop(True)),
    "a bucket beside another op": Silent(
        bucket_beside_own_op, "module", None, "of its own", "a DDP bucket", ()
    ),
    "unfrozen": Silent(
        unfrozen(), "unreduced", 6, "updates", "2 parameters (shapes [32, 32], [32])"
    ),
    "unfrozen, accumulating": Silent(unfrozen(microbatches=3), "unreduced", 6, "updates"),
    "unfrozen and wrapped again": Silent(unfrozen(rebuilds=True)),
    "head outside DDP": Silent(head_outside_ddp(), "unreduced", 0, "updates", "Build DDP again"),
    "head reduced by hand": Silent(head_outside_ddp("by hand")),
    "head that DDP is told to ignore": Silent(head_outside_ddp("ignored")),
    "bypassed": Silent(bypassed(False), "unreduced", 0, "updates", "and not its .module"),
    "bypassed, and reduced by hand": Silent(bypassed(True)),
    "one step under no_sync": Silent(
        stepped_under_no_sync, "unreduced", 4, "updates", "in 1 step,"
    ),
    "root not sharded": Silent(sharded(False), "unreduced", 0, "updates", "root module too"),
    "root sharded": Silent(sharded(True)),
    "by hand, and then more": Silent(by_hand_with_a_later_group, "unreduced", 4, "updates"),
    "one rank skips": Silent(skipping({1}), "optimizer_step", 5, "updates", "rank 1 left", (1,)),
    "all ranks skip": Silent(skipping({0, 1})),
    "a temperature outside DDP": Silent(temperature, "unreduced", 0, "updates", "1 parameter ("),
    "never wrapped": Silent(never_wrapped, "unreduced", 0, "updates", "Wrap the", suspected=True),
    "a penalty between two optimizers": Silent(penalty_between_two_optimizers),
    "local models around DDP": Silent(local_models_around_ddp),
    "DDP's join": Silent(joined),
    "local SGD under no_sync": Silent(averaged_under_no_sync),
    "compression hook": Silent(compressed),
    "half-precision hook": Silent(in_half_precision),
    "post-local SGD": Silent(post_local_sgd),
    "local SGD by hand": Silent(local_sgd_by_hand),
    "master weights": Silent(master_weights),
    "ZeRO": Silent(zero_redundancy),
    "tensor parallel": Silent(tensor_parallel),
    "stages with a tied weight": Silent(stages_with_a_tied_weight),
    "experts": Silent(experts),
    "two optimizers": Silent(two_optimizers),
}


def check_of(case, backend, directory):
    def job(rank):
        case.job(rank, backend.device)
        backend.synchronize()
        commlens.events()  # which waits until the record has what the GPU has finished
        dist.barrier()

    backend.run(job, env={"COMMLENS_DIR": directory})
    return commlens.load(directory).check()


def assert_is_right(case, check):
    text = check_text(check)
    found = [(f.kind, f.field, f.step, f.ranks, f.suspected) for f in check.findings]
    truth = [("mismatch", case.field, case.step, case.ranks, case.suspected)] * bool(case.field)
    assert found == truth, text
    lines = [source_of(f"{__file__}:{n}") for n in re.findall(r"silent_jobs.py:(\d+)", text)]
    assert case.line is None or any(line.endswith(f"# {case.line}") for line in lines), text
    assert case.said in text, text
