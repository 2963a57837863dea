import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from support import native, ranks

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_NUM_THREADS"] = "1"
for _name in ("DIR", "BUFFER_MB", "DISABLE", "DEVICE_TIMING", "NCCL_PLUGIN", "MIRROR", "SAMPLER"):
    os.environ.pop(f"COMMLENS_{_name}", None)
os.environ.pop("COMMLENS_PROFILER_ROWS", None)


@pytest.fixture(scope="session")
def hook_built():
    """So that no job spends its time limit on compiling."""
    source = "from commlens.capture.cache import find_or_build; find_or_build()"  # needs no Typer
    subprocess.run([sys.executable, "-c", source], check=True, capture_output=True)


@pytest.fixture(scope="session")
def run_job(hook_built):
    return ranks.run_job


@pytest.fixture(scope="session")
def writers(tmp_path_factory):
    """Makes real record writers, with no torch and no job behind them."""
    return native.Writers(tmp_path_factory.mktemp("shim"))
