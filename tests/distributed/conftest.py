import contextlib
import itertools
import os

import pytest
import torch.distributed as dist

import commlens
from support.hung_jobs import Job
from support.ranks import start_job


@pytest.fixture
def record(run_job, tmp_path):
    """Runs a job on Gloo, and returns the directory of its records."""
    runs = itertools.count()

    def record(job, size=2):
        directory = tmp_path / str(next(runs))
        run_job(job, size, {"COMMLENS_DIR": directory})
        return directory

    return record


@pytest.fixture
def report_of(record):
    return lambda job, size=2: commlens.load(record(job, size)).report()


@pytest.fixture
def start(hook_built, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(program, size=3, warm_up=True, **env):
            def as_a_script(rank):
                if warm_up:
                    dist.barrier()
                try:
                    program(rank)
                except RuntimeError:
                    os._exit(1)

            env = {"COMMLENS_DIR": tmp_path, **env}
            job = Job(tmp_path, *stack.enter_context(start_job(as_a_script, size, env)))
            stack.callback(job.kill, range(size))
            return job

        yield start
