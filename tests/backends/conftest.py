import pytest

from support import simulation
from support.backends import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request, hook_built):
    BACKENDS[request.param].require()
    return BACKENDS[request.param]


@pytest.fixture
def nccl(hook_built):
    BACKENDS["nccl"].require()
    return BACKENDS["nccl"]


@pytest.fixture
def simulated(hook_built):
    BACKENDS["simulated"].require()
    return BACKENDS["simulated"]


@pytest.fixture
def run(simulated, run_job):
    """Runs `job()` on a simulated GPU, as rank 0 of two, and checks that nothing was harmed."""

    def run(job, backend="nccl", **env):
        def on_rank_0(rank):
            if rank == 0:
                simulation.attach(backend=backend)
                result = job()
                counts = simulation.counts()
                assert (counts.violations, counts.queries_by_main_thread) == (0, 0)
                assert counts.destroyed_elsewhere == 0
                return result
            return None

        return run_job(on_rank_0, 2, {"COMMLENS_DEVICE_TIMING": 1} | env)[0]

    return run
