"""Runs a function on real Gloo ranks.

All ranks of all tests are forks of one server that has imported torch, so a job starts in a
fraction of a second and still gets processes of its own, to configure, crash or kill.
"""

import contextlib
import datetime
import importlib
import io
import marshal
import multiprocessing
import multiprocessing.connection
import os
import socket
import tempfile
import time
import traceback
import types

import cloudpickle

TIME_LIMIT_S = 150

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", "pytest"]
)


class _JobPickler(cloudpickle.Pickler):
    """Keeps the file names of nested functions, so that their ops have real sites."""

    def reducer_override(self, value):
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(job):
    buffer = io.BytesIO()
    _JobPickler(buffer).dump(job)
    return buffer.getvalue()


def free_ports(count):
    """Different ports on loopback, none of which is in use now."""
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def join_world(rank, size, meeting_place, timeout_s=60, backend="gloo"):
    import torch.distributed as dist

    timeout = datetime.timedelta(seconds=timeout_s)
    dist.init_process_group(
        backend, f"file://{meeting_place}", rank=rank, world_size=size, timeout=timeout
    )


def _rank_main(pickled_job, rank, size, meeting_place, env, options, results):
    os.environ.update(env)
    try:
        import torch.distributed as dist

        dist.set_debug_level_from_env()
        if options["import_first"]:
            importlib.import_module("commlens")
        if options["join"]:
            join_world(rank, size, meeting_place)
        outcome = cloudpickle.dumps((True, cloudpickle.loads(pickled_job)(rank)))
    except BaseException:
        outcome = cloudpickle.dumps((False, traceback.format_exc()))
    # A rank that left early would look like a failure to its peers.
    with contextlib.suppress(EOFError, ConnectionError):
        results.send_bytes(outcome)
        results.recv_bytes()


@contextlib.contextmanager
def start_job(job, size=2, env=None, *, import_first=True, join=True):
    """Yields the ranks' processes and a function that waits for their results."""
    env = {name: str(value) for name, value in (env or {}).items()}
    options = {"import_first": import_first, "join": join}
    with tempfile.TemporaryDirectory() as directory:
        processes, pipes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (pickled(job), rank, size, f"{directory}/store", env, options)
            processes.append(_context.Process(target=_rank_main, args=(*arguments, theirs)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        try:
            yield processes, lambda: _collect(processes, pipes)
        finally:
            for pipe in pipes:
                pipe.close()
            deadline = time.monotonic() + 5
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
                process.kill()
                process.join()


def _collect(processes, pipes):
    results = {}
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        ready = multiprocessing.connection.wait(waiting, TIME_LIMIT_S)
        assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} did not finish"
        for pipe in ready:
            rank = pipes.index(pipe)
            try:
                succeeded, results[pipe] = cloudpickle.loads(pipe.recv_bytes())
            except EOFError:
                processes[rank].join(5)
                raise EOFError(f"rank {rank} died with status {processes[rank].exitcode}") from None
            assert succeeded, f"rank {rank} raised:\n{results[pipe]}"
    return [results[pipe] for pipe in pipes]


def run_job(job, size=2, env=None, **options):
    """What `job(rank)` returned on each rank."""
    with start_job(job, size, env, **options) as (_, results):
        return results()


def wait_until(condition, limit_s=60):
    deadline = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
