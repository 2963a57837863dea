"""Runs the parts of a large job of reading or analysis, on this machine or on a Dask cluster."""

import ctypes
import multiprocessing
import platform
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import polars as pl

from commlens.errors import InputError

_MAX_THREADS = 8  # each holds a window in memory, and more would crowd out a job on this host
_HELD_EVENTS = 2_000_000  # by all threads together, which is about a GiB
_PATIENCE_S = 10  # for a scheduler to answer, and to have a worker
_FORK_MS = 200  # of work, from which starting processes pays

_Shared = TypeVar("_Shared")
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Workers(Protocol):
    """Something that calls a function on many items, here or elsewhere."""

    def map(
        self, function: Callable[[_Shared, _Item], _Result], shared: _Shared, items: Iterable[_Item]
    ) -> Iterator[_Result]:
        """In the order of the items, of which only a few are taken at a time."""


class InTurn:
    """Works on one item after the other, on the calling thread."""

    def map(
        self, function: Callable[[_Shared, _Item], _Result], shared: _Shared, items: Iterable[_Item]
    ) -> Iterator[_Result]:
        return (function(shared, item) for item in items)


class Processes:
    """Works in forks of this process, for functions that hold the GIL. Polars hangs in a fork."""

    def map(
        self, function: Callable[[_Shared, _Item], _Result], shared: _Shared, items: Iterable[_Item]
    ) -> Iterator[_Result]:
        count = min(pl.thread_pool_size(), _MAX_THREADS)
        with ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _drop_streams) as pool:
            yield from _in_order((pool.submit(function, shared, item) for item in items), 2 * count)


@dataclass(frozen=True)
class Threads:
    """Works on this machine's cores, for functions that spend their time in NumPy or Polars."""

    # Only then may we tune the allocator, or fork.
    in_own_command: bool = False
    most: int = _MAX_THREADS

    def for_windows(self, events: int) -> Workers:
        """For work on so many events at a time."""
        most = min(_HELD_EVENTS // max(events, 1), self.most)
        if most <= 1:
            return InTurn()
        if self.in_own_command:
            _keep_threads_memory()
        return Threads(self.in_own_command, most)

    def for_python(self, work_ms: float) -> Workers:
        """For work that holds the GIL. `work_ms` is a guess at its length."""
        pays = work_ms > _FORK_MS and pl.thread_pool_size() > 1
        return Processes() if self.in_own_command and pays else InTurn()

    def map(
        self, function: Callable[[_Shared, _Item], _Result], shared: _Shared, items: Iterable[_Item]
    ) -> Iterator[_Result]:
        count = min(pl.thread_pool_size(), self.most)
        with ThreadPoolExecutor(count) as pool:
            yield from _in_order((pool.submit(function, shared, item) for item in items), count + 1)


@dataclass(frozen=True)
class Cluster:
    """Works on a Dask cluster. All data goes as tasks, which are run again if a worker dies."""

    address: str

    def map(
        self, function: Callable[[_Shared, _Item], _Result], shared: _Shared, items: Iterable[_Item]
    ) -> Iterator[_Result]:
        try:
            import distributed
        except ImportError as error:
            raise InputError("a scheduler needs Dask: install commlens's extra `dask`") from error
        try:
            distributed.comm.addressing.resolve_address(self.address)  # a client would only retry
            client = distributed.Client(self.address, timeout=_PATIENCE_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"the scheduler {self.address} can't be reached: {error}") from error
        with client:
            try:
                client.wait_for_workers(1, _PATIENCE_S)
                common = client.submit(_opened, _Sealed(shared), pure=False)
                futures = (
                    client.submit(_apply, function, common, _Sealed(item), pure=False)
                    for item in items
                )
                yield from _in_order(futures, 2 * sum(client.nthreads().values()) + 1)
            except InputError:
                raise
            except (Exception, distributed.CancelledError) as error:
                raise InputError(f"the cluster at {self.address} failed: {error}") from error


class _Sealed:
    """Keeps Dask from searching a value for tasks, and from rebuilding its tuples."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _keep_threads_memory() -> None:
    """glibc gives a thread's heap back to the kernel after each window, and faults it in anew.

    On the 10 million events of benchmarks/large_runs.py, keeping it halves the time in the kernel
    and takes `report` from 10.8 to 9.4 s, for 85 MiB. With one window at a time it gains nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for setting in (trim_threshold, 2**27), (top_pad, 2**26), (mmap_threshold, 2**23):
            ctypes.CDLL(None).mallopt(*setting)


def _drop_streams() -> None:
    """A fork flushes them as it ends, and the progress bar's thread may have held their lock."""
    sys.stdout = sys.stderr = None


def _opened(sealed: _Sealed) -> Any:
    return sealed.value


def _apply(function: Callable[[Any, Any], _Result], shared: Any, item: _Sealed) -> _Result:
    return function(shared, item.value)


def _in_order(futures: Iterable[Any], ahead: int) -> Iterator[Any]:
    pending: deque[Any] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
