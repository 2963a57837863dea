import pytest
import torch
import torch.distributed as dist

from support import emulator, ranks
from support.backends import BACKENDS


@pytest.fixture(scope="session")
def gpu(hook_built):
    """A real one, or the emulated one."""
    BACKENDS["nccl"].require()


@pytest.fixture(scope="session")
def emulated(hook_built):
    emulator.require()


def warm_up():
    """As a job's first op does, one on an idle GPU ties the clocks together however busy the host
    is. The test is not shown its event."""
    import commlens

    emulator.all_reduce(group=dist.new_group())
    torch.cuda.synchronize()
    emulator.settled()
    events = commlens.events
    commlens.events = lambda: events()[1:]


@pytest.fixture
def run(emulated):
    """Runs `job()` as rank 0 of two, and checks that commlens kept to itself."""

    def run(job, backend="nccl", **env):
        def checked():
            warm_up()
            result, counts = job(), emulator.counts()
            assert (counts.driver_streams, counts.driver_waits, counts.contexts) == (0, 0, 1)
            assert (counts.broken_captures, counts.queries_by_main_thread) == (0, 0)
            return result

        return emulator.run_alone(checked, backend, {"COMMLENS_DEVICE_TIMING": 1} | env)

    return run


@pytest.fixture
def start(emulated, tmp_path):
    """Starts ranks that record into `tmp_path`, and whose GPUs wait for no other."""

    def start(job, size=2, **env):
        def joined(rank):
            ranks.join_world(rank, size, tmp_path / "store", backend="nccl")
            return job(rank)

        env = emulator.ALONE | {"COMMLENS_DIR": tmp_path, "COMMLENS_DEVICE_TIMING": 1} | env
        return ranks.start_job(joined, size, env, join=False)

    return start
