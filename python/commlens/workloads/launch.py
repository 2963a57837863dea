"""Runs a workload on every rank: as one of a launcher's, or in processes of its own."""

import contextlib
import importlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from commlens.backends import backend_of
from commlens.capture import settings
from commlens.errors import InputError
from commlens.readers import progress
from commlens.readers.progress import showing_progress
from commlens.workloads.options import Place


def launcher_place(nproc: int | None) -> Place | None:
    """Returns the rank that a launcher gave this process, or None if we start the ranks."""
    place = settings.launcher_place()
    if place and nproc and place[1] > 1:
        raise InputError("--nproc starts ranks by itself, so leave it out under a launcher")
    return Place(*place) if place and not nproc else None


def run_ranks(
    workload: str,
    argument_of: Callable[[int], Any],
    place: Place | None,
    size: int,
    backend: str | None,
) -> Any:
    """Calls the `run(world, argument)` of a module. Returns rank 0's result, and None elsewhere."""
    if place is not None:
        progress.enabled &= place.rank == 0
        with showing_progress(f"Running on {size:,} ranks"):
            return _run_rank(workload, argument_of(place.rank), place, backend)
    if backend and (launcher := backend_of(backend).launcher):
        raise InputError(f"the {backend} backend needs {launcher}, and not --nproc")
    context = multiprocessing.get_context("forkserver")  # so that torch is imported once
    context.set_forkserver_preload([workload])
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // size, 1)))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        pipes = []
        for rank in range(size):
            ours, theirs = context.Pipe(duplex=False)
            own = Place(rank, size, rank, size, f"{directory}/{os.path.basename(directory)}")
            process = context.Process(
                target=_serve, args=(theirs, workload, argument_of(rank), own, backend)
            )
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.push(lambda failure, *_, process=process: process.kill() if failure else None)
            pipes.append(ours)
        with showing_progress(f"Running on {size:,} ranks"):
            return _collect(pipes)


def _collect(pipes: list[Any]) -> Any:
    results: dict[int, Any] = {}
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
        for pipe in multiprocessing.connection.wait(waiting):
            rank = pipes.index(pipe)
            try:
                results[rank] = pipes[rank].recv()
            except EOFError as error:
                raise InputError(f"rank {rank} died") from error
            if isinstance(results[rank], InputError):
                raise results[rank]
    return results[0]


def _serve(pipe: Connection, *arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    try:
        pipe.send(_run_rank(*arguments))
    except InputError as error:
        pipe.send(error)


def _run_rank(workload: str, argument: Any, place: Place, backend: str | None) -> Any:
    try:
        from commlens.workloads.world import joined
    except ModuleNotFoundError as error:
        raise InputError(f"install torch first: {error}") from error
    try:
        with _stdout_to_stderr(), joined(place, backend) as world:
            result = importlib.import_module(workload).run(world, argument)
    except (RuntimeError, MemoryError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"rank {place.rank} failed: {cause}") from error
    return result if place.rank == 0 else None


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Backends and users' models print, and --json must stand alone."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
