"""What the compute stream waits for, and the model of a step, in the patterns of DDP, FSDP2 and
Megatron. Two simulated GPUs meet in each collective, so the true step is known."""

import itertools
import time

import pytest
import torch.distributed as dist

import commlens
from support import simulation
from support.simulation import MS, Kernel, Stream, all_reduce, ops, settled

CLOCK_ERROR_NS = 2 * MS
STEPS, LAYERS = 10, 4


def blocked_ns(event):
    return event.blocked_start_ns, event.blocked_end_ns


@pytest.mark.parametrize("how", ["sync", "async", "through another stream"])
@pytest.mark.parametrize("compute_ms", [10, 60])
def test_an_op_on_a_side_stream_blocks_only_when_the_compute_stream_waits(run, how, compute_ms):
    def job():
        simulation.optimizer_step()
        compute, side, further = Stream(default=True), Stream(), Stream()
        gate = Kernel(duration_ns=0)
        side.wait_stream(compute)
        with side.current():
            op = Kernel(lambda: all_reduce(async_op=how == "async"), duration_ns=40 * MS)
            if op.work:
                op.work.wait()
        further.wait_stream(side)
        overlapped = Kernel(duration_ns=compute_ms * MS)
        compute.wait_stream(further if how == "through another stream" else side)
        for kernel in (op, overlapped, gate):
            kernel.release()
        simulation.synchronize()
        return settled(), (overlapped.times[1], op.times[1]), side.stream_id

    [event], exposed_ns, stream_id = run(job)
    assert (event.timing, event.stream) == ("device", stream_id)
    expected = pytest.approx(exposed_ns, abs=CLOCK_ERROR_NS) if compute_ms < 40 else (None, None)
    assert blocked_ns(event) == expected


def test_a_job_may_compute_on_a_stream_of_its_own(run):
    def job():
        all_reduce()
        with Stream().current():
            simulation.optimizer_step()
            gate, op = Kernel(), Kernel(all_reduce, duration_ns=20 * MS)
        op.release()
        gate.release()
        return settled(), op.times

    (first, second), times = run(job)
    assert first.stream == 0 != second.stream
    assert blocked_ns(second) == pytest.approx(times, abs=CLOCK_ERROR_NS)


class Gpu:
    """Nothing runs until `run`, so the host is ahead however busy its cores are. Times are in
    milliseconds."""

    def __init__(self, slowness):
        self._slowness, self._gate, self._collectives = slowness, Kernel(), []
        self.main, self.gathers, self.reduces = Stream(default=True), Stream(), Stream()

    def run(self):
        store = dist.distributed_c10d._get_default_store()
        store.set(f"launched {dist.get_rank()}", str(time.monotonic_ns()))
        self._gate.release(max(int(store.get(f"launched {rank}")) for rank in (0, 1)) + 1000 * MS)
        for kernel in self._collectives:
            kernel.meet(store)
        simulation.synchronize()

    def compute(self, time_ms):
        Kernel(duration_ns=int(time_ms * self._slowness * MS)).release()

    def collective(self, time_ms, elements, **options):
        launch = lambda: dist.all_reduce(simulation.ones(elements), **options)  # noqa: E731
        self._collectives.append(Kernel(launch, duration_ns=time_ms * MS))
        return self._collectives[-1].work

    def aside(self, stream, time_ms, elements):
        stream.wait_stream(self.main)
        with stream.current():
            self.collective(time_ms, elements)
        return stream.record_event()


def ddp(gpu):
    """Its buckets queue, and it waits for them through futures."""
    gpu.compute(10)
    futures = []
    for layer in range(LAYERS):
        gpu.compute(5)
        futures.append(gpu.collective(8, 2**20 + layer, async_op=True).get_future())
    for future in futures:
        future.wait()


def fsdp(gpu):
    gathered = gpu.aside(gpu.gathers, 4, 2**20)
    for layer in range(1, LAYERS + 1):
        gpu.main.wait_event(gathered)
        if layer < LAYERS:
            gathered = gpu.aside(gpu.gathers, 4, 2**20 + layer)
        gpu.compute(6)
    reduced = None
    for layer in range(LAYERS):
        gpu.compute(6)
        if reduced:
            gpu.main.wait_event(reduced)
        reduced = gpu.aside(gpu.reduces, 4, 2**21 + layer)
    gpu.main.wait_event(reduced)


def megatron(gpu):
    """A blocking all-reduce forwards, and backwards one that overlaps the weights' gradient."""
    for _ in range(LAYERS):
        gpu.compute(4)
        gpu.collective(2, 2**20)
    for _ in range(LAYERS):
        gpu.compute(4)
        work = gpu.collective(3, 2**21, async_op=True)
        gpu.compute(4)
        work.wait()


def train(run_job, directory, step, slowness):
    """Returns the report, and the true step in seconds."""

    def job(rank):
        simulation.attach()
        simulation.optimizer_step()
        gpu, ends = Gpu(slowness if rank == 1 else 1), []
        for _ in range(STEPS):
            step(gpu)
            gpu.compute(2)
            ends.append(ops.kernel_count() - 1)
            commlens.step()
        gpu.run()
        settled()
        return [ops.end_ns(kernel) for kernel in ends]

    ends_ns = run_job(job, 2, {"COMMLENS_DIR": directory, "COMMLENS_DEVICE_TIMING": 1})[0]
    steps_ns = sorted(later - earlier for earlier, later in itertools.pairwise(ends_ns))
    return commlens.load(directory).report(), steps_ns[STEPS // 2] / 1e9


@pytest.mark.parametrize(("step", "exposed_ms"), [(ddp, 17), (fsdp, 8), (megatron, 8)])
def test_the_model_follows_the_compute_stream(simulated, run_job, tmp_path, step, exposed_ms):
    healthy, healthy_s = train(run_job, tmp_path / "healthy", step, 1)
    slow, slow_s = train(run_job, tmp_path / "slow", step, 2)

    assert not [each for each in healthy.slowdowns if each.kind != "communication"]
    assert healthy.steps.mean_s == pytest.approx(healthy_s, rel=0.05)
    assert healthy.steps.blocked_s == pytest.approx(exposed_ms / 1e3, abs=0.002)
    assert slow.steps.mean_s == pytest.approx(slow_s, rel=0.05)
    found = slow.slowdowns[0]
    assert (found.kind, found.ranks) == ("rank", (1,))
    assert found.expected_step_s == pytest.approx(healthy_s, rel=0.05)
