"""A host's waits for its own GPU, which the record keeps as ranges."""

import time

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

from support import emulator
from support.emulator import MS, Kernel, ones

KERNEL_NS = 20 * MS


def gpu_syncs():
    from commlens.capture import live

    record = live._read()
    return [
        (int(each["start_ns"]), int(each["end_ns"]))
        for each in record.ranges
        if record.range_names[each["name"]] == "Waiting for the GPU"
    ]


def in_inference_mode(_):
    with torch.inference_mode():
        return ones(1).item()


# Each is given [[1, 1], [1, 1]] on the GPU.
WAITS = {
    "item": (lambda values: values.sum().item(), 4),
    "bool": (lambda values: bool(values.any()), True),
    "tolist": (lambda values: values.tolist(), [[1, 1], [1, 1]]),
    "a copy with a conversion": (
        lambda values: torch.zeros(2, 4, dtype=torch.int8)[:, ::2].copy_(values).sum().item(),
        4,
    ),
    "to the GPU": (lambda _: torch.ones(3).to("cuda").shape, (3,)),
    "nonzero": (lambda values: values.nonzero().shape, (4, 2)),
    "a mask": (lambda values: values[values > 0].shape, (4,)),
    "a subclass": (lambda values: TwoTensor(values, values).cpu().a.tolist(), [[1, 1], [1, 1]]),
    "inference mode": (in_inference_mode, 1),
}


def test_each_wait_for_the_gpu_is_one_range_that_ends_after_the_kernel(run):
    def job():
        values, seen = ones(2, 2), {}
        for name, (wait, _) in WAITS.items():
            wait(values)  # the first call is slow, and could outlast the kernel
            kernel, called_ns = Kernel(duration_ns=KERNEL_NS), time.monotonic_ns()
            kernel.release(called_ns + 5 * KERNEL_NS)
            result = wait(values)
            seen[name] = result, called_ns, kernel.times[1], time.monotonic_ns()
        return seen, gpu_syncs()

    seen, ranges = run(job)
    for name, (result, called_ns, kernel_end_ns, returned_ns) in seen.items():
        assert result == WAITS[name][1]
        [(start_ns, end_ns)] = [each for each in ranges if each[0] < kernel_end_ns < each[1]]
        assert called_ns < start_ns and end_ns < returned_ns, name


def test_calls_that_do_not_wait_for_the_gpu_are_unchanged_and_leave_no_range(run):
    def traced(values):
        return torch.empty_like(values).copy_(values).nonzero(), values.sum().item()

    def job():
        values, pinned, large = ones(4), torch.ones(4).pin_memory(), torch.ones(2**22)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            doubles = values.double()
        began_ns, stuck = time.monotonic_ns(), Kernel()
        values.copy_(pinned, non_blocking=True)
        graph.replay()
        on_host = len(large.nonzero()), large.clone().copy_(large)[0].item()
        with FakeTensorMode() as mode:
            device = mode.from_tensor(values).cpu().device.type
        code = make_fx(traced, tracing_mode="symbolic")(values).code
        ranges = [each for each in gpu_syncs() if each[0] > began_ns]
        stuck.release()
        return ranges, on_host, device, code, doubles.tolist()

    ranges, on_host, device, code, doubles = run(job)
    assert (ranges, on_host, device, doubles) == ([], (2**22, 1), "cpu", [1] * 4)
    assert all(op in code for op in ("copy_", "nonzero", "_local_scalar_dense"))


def test_an_error_in_a_wait_reaches_the_job(run):
    def job():
        values = ones(1)
        # torch's watchdog would abort the rank if it met the error while it polls the warm-up.
        for group in torch.distributed.distributed_c10d._world.pg_map:
            group._wait_for_pending_works()
        emulator.set_errors(fault=700)
        with pytest.raises(RuntimeError, match="CUDA error"):
            values.cpu()
        emulator.set_errors()

    run(job)
