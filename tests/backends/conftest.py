import pytest

from support.backends import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request, hook_built):
    BACKENDS[request.param].require()
    return BACKENDS[request.param]


@pytest.fixture(params=["nccl", "nccl2"])
def nccl(request, hook_built):
    BACKENDS[request.param].require()
    return BACKENDS[request.param]
