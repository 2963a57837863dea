import contextlib
import itertools

import pytest

import commlens
from support.hung_jobs import started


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
        yield lambda *arguments, **options: stack.enter_context(
            started(tmp_path, *arguments, **options)
        )
