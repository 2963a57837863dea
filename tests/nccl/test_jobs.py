"""Jobs that know nothing of commlens, on a GPU that is real or emulated.

After its warm-up, a job's GPU is held until the host has launched all its steps. So the steps that
are judged take the GPU's time alone, however busy the host's cores are.
"""

import functools
import importlib.util
import os
import runpy
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from support import emulator, ranks
from support.backends import BACKENDS
from support.emulator import MS

pytestmark = pytest.mark.timed

JOBS = Path(__file__).with_name("jobs")
STEPS, WARM_UP = 18, 11  # DDP waits for its GPU in each of its first ten
JUDGED = range(WARM_UP + 1, STEPS)
HEAD_START_CYCLES = 4 * 10**9  # for a real GPU, which can't be held
NEEDS = {"accelerated": "accelerate", "megatron_core": "megatron"}
TIMINGS = {"without": 0, "import": "", "run": 1}

CASES = [(job, "nccl") for job in ("ddp", "fsdp2", "pipelining", *NEEDS)]
CASES += [("ddp", "nccl2"), ("fsdp2", "nccl2")]
each_job = pytest.mark.parametrize(("job", "backend"), CASES)
each_setting = pytest.mark.parametrize(
    ("queues", "timing"), [(8, "run"), (8, "import"), (1, "run")]
)


class Rank(NamedTuple):
    results: list[float]
    step_ms: float
    account: list[emulator.Entry]  # of the compute stream


class Steps:
    """Holds the GPU, and notes when it ends each step."""

    def __init__(self):
        self.ends, self._gate = [], None
        register_optimizer_step_post_hook(self._after_step)

    def _after_step(self, *_):
        self.ends.append(torch.cuda.Event(enable_timing=True))
        self.ends[-1].record()
        if len(self.ends) == WARM_UP and emulator.is_present():
            self._gate = emulator.Kernel()
        elif len(self.ends) == WARM_UP:
            torch.cuda._sleep(HEAD_START_CYCLES)

    def finish(self):
        if self._gate:
            store, keys = dist.group.WORLD.get_group_store(), map(str, range(dist.get_world_size()))
            store.set(str(dist.get_rank()), str(time.monotonic_ns()))
            self._gate.release(max(int(store.get(key)) for key in keys) + 200 * MS)
        torch.cuda.synchronize()
        first, last = self.ends[JUDGED[0] - 1], self.ends[JUDGED[-1]]
        return first.elapsed_time(last) / len(JUDGED)


def as_torchrun_would(job, rank):
    gpu = rank % torch.cuda.device_count()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(gpu), NCCL_HOSTID=f"host-{rank}")
    torch.cuda.set_device(gpu)
    if emulator.is_present() and rank == 1:
        emulator.set_slowness(1.5)
    assert ("commlens" in sys.modules) == (os.environ["COMMLENS_DEVICE_TIMING"] != "0")
    sys.path.insert(0, str(JOBS))
    steps = Steps()
    results = runpy.run_path(str(JOBS / f"{job}.py"), run_name="__main__")["results"]
    step_ms = steps.finish()
    account = [each for each in emulator.account() if not each.stream] if steps._gate else []
    rank = Rank([each.item() for each in results], step_ms, account)
    if commlens := sys.modules.get("commlens"):
        commlens.events()  # which lets the record catch up with the GPU
    dist.barrier()
    dist.destroy_process_group()
    return rank


@pytest.fixture(scope="module")
def launch(gpu, tmp_path_factory):
    @functools.cache
    def launch(job, backend, queues, timing):
        if job in NEEDS and not importlib.util.find_spec(NEEDS[job]):
            pytest.skip(f"{NEEDS[job]} is not installed")
        BACKENDS[backend].require()
        [port] = ranks.free_ports(1)
        size, records = 4 if job == "megatron_core" else 2, tmp_path_factory.mktemp(job)
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": size}
        env |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1, "BACKEND": backend}
        env |= {"CUDA_DEVICE_MAX_CONNECTIONS": queues, "EMULATOR_LAUNCH_QUEUE": 10**6}
        env |= {"COMMLENS_DIR": records, "COMMLENS_DEVICE_TIMING": TIMINGS[timing]}
        env |= {"TORCHDYNAMO_DISABLE": 1, "HF_HUB_DISABLE_TELEMETRY": 1}
        run = functools.partial(as_torchrun_would, job)
        return ranks.run_job(run, size, env, join=False, import_first=timing != "without"), records

    return launch


@each_job
@each_setting
def test_results_and_step_time_are_the_same_as_without_us(launch, job, backend, queues, timing):
    (ours, _), (stock, _) = (launch(job, backend, queues, each) for each in (timing, "without"))
    assert len(set(ours[0].results)) == len(ours[0].results)
    assert [rank.results for rank in ours] == [rank.results for rank in stock]
    allowed = 0.001 if emulator.is_present() else 0.02
    assert ours[0].step_ms == pytest.approx(stock[0].step_ms, rel=allowed)


def union_ns(intervals):
    total_ns = until_ns = 0
    for from_ns, to_ns in sorted(intervals):
        total_ns += max(to_ns - max(from_ns, until_ns), 0)
        until_ns = max(until_ns, to_ns)
    return total_ns


def assert_close(pairs, parts=1):
    """To 2%, or 0.2 ms for each part. In the median, since a busy host polls some events late."""
    recorded, true = zip(*pairs, strict=True)
    error_ns = statistics.median(abs(ours - truth) for ours, truth in pairs)
    assert error_ns <= max(0.02 * statistics.median(true), parts * 0.2 * MS), (recorded, true)


@functools.cache
def load(records):
    import commlens  # not at the top, since some ranks must run without it

    return commlens.load(records)


@each_job
@each_setting
def test_waits_are_those_of_the_emulators_account(emulated, launch, job, backend, queues, timing):
    results, records = launch(job, backend, queues, timing)
    run = load(records)
    assert set(run.events["status"]) == {"ok"}
    for rank, (_, _, account) in enumerate(results):
        ends_ns = run.phases.filter(rank=rank, phase="optimizer")["end_ns"]
        events = run.events.filter(rank=rank).drop_nulls("blocked_end_ns")
        launches = events.select("launch_ns", "blocked_start_ns", "blocked_end_ns").rows()
        waits = []
        for step in JUDGED:
            during = range(ends_ns[step - 1], ends_ns[step])
            held = [each for each in account if each.launch_ns in during and each.name != "sleep"]
            true_ns = [each.end_ns - each.reached_ns for each in held]
            recorded_ns = union_ns(each[1:] for each in launches if each[0] in during)
            waits.append((recorded_ns, sum(true_ns)))
        summaries = run.optimizer_steps.filter(rank=rank)["blocked_ns"]
        assert_close([(summaries[step], each[0]) for step, each in zip(JUDGED, waits, strict=True)])
        if (job, backend, queues) == ("fsdp2", "nccl2", 1):
            # Its compute stream also stands in the queue behind ops that it doesn't wait for. That
            # isn't recorded, so here only too long a wait is an error.
            waits = [(max(each), each[1]) for each in waits]
        # With one queue, where each wait begins is polled.
        assert_close(waits, parts=sum(map(bool, true_ns)) if queues == 1 else 1)


@each_job
@each_setting
@pytest.mark.parametrize("name", ["forward", "backward"])
def test_phases_are_those_of_the_emulators_account(
    emulated, launch, job, backend, queues, timing, name
):
    results, records = launch(job, backend, queues, timing)
    phases = load(records).phases
    for rank, (_, _, account) in enumerate(results):
        lengths = []
        for phase in phases.filter(rank=rank, phase=name).iter_rows(named=True):
            during = range(phase["start_ns"], phase["end_ns"])
            if phase["optimizer_step"] in JUDGED:
                inside = [each for each in account if each.launch_ns in during]
                true_ns = inside[-1].end_ns - inside[0].reached_ns
                lengths.append((phase["device_end_ns"] - phase["device_start_ns"], true_ns))
        assert len(lengths) >= len(JUDGED)
        assert_close(lengths)


@each_job
@each_setting
def test_the_slow_gpu_is_named(emulated, launch, job, backend, queues, timing):
    results, records = launch(job, backend, queues, timing)
    report = load(records).report(steps=JUDGED)
    assert report.slowdowns[0].ranks == (1,)
    assert report.steps.mean_s == pytest.approx(results[0].step_ms / 1e3, rel=0.02)
    assert not report.steps.estimated
    assert not any("same buckets" in each.message for each in report.slowdowns)
    assert report.findings == ()
