"""One rank's view of a workload's ranks."""

import contextlib
import operator
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from commlens.backends import backend_of, default_backend
from commlens.capture import controls
from commlens.errors import InputError, warn
from commlens.wording import plural, size_text
from commlens.workloads.memory import require_host_memory
from commlens.workloads.options import Place

_CLOCK_ROUNDS = 21  # enough for a median that a few late wake-ups don't move

Spans = list[tuple[float, float]]
"""Each repeat's start and end, in seconds after the instant that the ranks agreed on."""

# torch 2.13 renamed these two.
all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class World:
    """One rank's handle on the job, with which it times ops together with its peer ranks.

    What it sends to keep time goes over a group of its own, and is not recorded.
    """

    def __init__(self, place: Place, backend: str, device: torch.device) -> None:
        self.rank, self.size, self._local_size = place.rank, place.size, place.local_size
        self.backend, self.device, self.host = backend, device, os.uname().nodename

    @cached_property
    def _control(self) -> Any:
        if backend_of(self.backend).launcher:  # then there is no store for another backend to use
            return dist.new_group()
        return dist.new_group(backend=default_backend(on_gpu=False).name)

    def require_memory(self, tensor_bytes: int) -> None:
        if self.device.type == "cpu":
            require_host_memory(tensor_bytes, self._local_size)
        elif tensor_bytes > (free := torch.cuda.mem_get_info(self.device)[0]):
            raise InputError(
                f"that needs {size_text(tensor_bytes)}; {self.device} has {size_text(free)} free"
            )

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def line_up(self) -> float:
        """Ranks leave a barrier as their threads happen to wake, so they agree on an instant."""
        self.synchronize()
        offset_s, notice_s = self._clock
        with unrecorded():
            now_s = torch.tensor([time.monotonic() - offset_s], dtype=torch.float64)
            dist.all_reduce(now_s, dist.ReduceOp.MAX, self._control)
        start_s = now_s.item() + offset_s + notice_s
        spin_until(start_s)
        return float(start_s)

    @cached_property
    def _clock(self) -> tuple[float, float]:
        """This rank's clock minus rank 0's, and how long it takes for all to hear of an instant."""
        ends_s = []
        with unrecorded():
            for _ in range(_CLOCK_ROUNDS):
                dist.all_reduce(torch.zeros(1), group=self._control)
                ends_s.append(time.monotonic())
        host, firsts_s = self.gather((self.host, ends_s))[0]
        offset_s = statistics.median(map(operator.sub, ends_s, firsts_s))
        notice_s = 2 * statistics.median(map(operator.sub, firsts_s[1:], firsts_s)) + 0.001
        return 0 if host == self.host and abs(offset_s) < notice_s else offset_s, notice_s

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        with unrecorded():
            dist.all_gather_object(values, value, self._control)
        return values

    def time_each(self, action: Callable[[], object], warmup: int, repeats: int) -> Spans:
        """Runs an action on this rank, each time from an agreed instant, and returns its times."""
        spans = []
        with unrecorded():
            for _ in range(warmup):
                action()
        for _ in range(repeats):
            agreed_s = self.line_up()
            began_s = time.monotonic()
            action()
            self.synchronize()
            spans.append((began_s - agreed_s, time.monotonic() - agreed_s))
        self.line_up()
        return spans

    def time_slowest(self, action: Callable[[], object], warmup: int, repeats: int) -> float:
        return slowest_s(self.gather(self.time_each(action, warmup, repeats)))


def spin_until(monotonic_s: float) -> None:
    while time.monotonic() < monotonic_s:
        os.sched_yield()


def slowest_s(by_rank: list[Spans]) -> float:
    """The slowest rank's median time, from the last rank's start in a repeat to its own end."""
    starts_s = [max(start_s for start_s, _ in spans) for spans in zip(*by_rank, strict=True)]
    medians_s: list[float] = [
        statistics.median(end_s - last_s for (_, end_s), last_s in zip(own, starts_s, strict=True))
        for own in by_rank
    ]
    return max(medians_s)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    enabled = controls.is_enabled()
    controls.disable()
    try:
        yield
    finally:
        if enabled:
            controls.enable()


@contextlib.contextmanager
def joined(place: Place, backend: str | None) -> Iterator[World]:
    """Initialises torch.distributed for this rank, and destroys its group afterwards."""
    backend = backend or _default_backend(place)
    on_gpu = backend_of(backend).on_gpu
    if not dist.is_backend_available(backend) or (on_gpu and not torch.cuda.is_available()):
        raise InputError(
            f"the {backend} backend is not available here; choose another with --backend"
        )
    device = torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(
            device := torch.device("cuda", place.local_rank % torch.cuda.device_count())
        )
    options: dict[str, Any] = {}
    if not backend_of(backend).launcher:
        options = {"init_method": _rendezvous(place), "rank": place.rank, "world_size": place.size}
    dist.init_process_group(backend, **options)
    yield World(place, backend, device)
    dist.destroy_process_group()


def _default_backend(place: Place) -> str:
    if (gpus := torch.cuda.device_count()) >= place.local_size:
        return default_backend(on_gpu=True).name
    if place.rank == 0:
        warn(
            f"this runs on Gloo and the CPU, and says nothing of NCCL: torch sees "
            f"{plural(gpus, 'GPU')} for {plural(place.local_size, 'rank')}. "
            "Choose a backend with --backend"
        )
    return default_backend(on_gpu=False).name


def _rendezvous(place: Place) -> str:
    if place.store_file:
        return f"file://{place.store_file}"
    if os.environ.get("MASTER_ADDR"):
        os.environ.setdefault("MASTER_PORT", "29500")
        return "env://"
    if place.local_size != place.size:
        raise InputError("set MASTER_ADDR to rank 0's host, as in `mpirun -x MASTER_ADDR=node1`")
    job = os.environ.get("PMIX_NAMESPACE") or f"{os.environ.get('SLURM_STEP_ID')}-{os.getppid()}"
    return f"file://{tempfile.gettempdir()}/commlens-{os.getuid()}-{job.encode().hex()[-100:]}"
