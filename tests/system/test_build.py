"""When the hook can't be built, the message says what to do, and the job goes on."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch

from support import cli, simulation

JOB = """
    import commlens, torch.distributed as dist
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.barrier()
    print(commlens.is_enabled(), commlens.events())
"""


@pytest.fixture
def empty_cache(tmp_path):
    return {"COMMLENS_CACHE_DIR": tmp_path / "cache", "CXX": ""}


def test_no_compiler(empty_cache, tmp_path):
    env = empty_cache | {"PATH": tmp_path}
    assert "`apt install g++`" in cli.commlens_cli("build", env=env, status=2).stderr
    done = cli.python(JOB, env=env)
    assert done.stdout.splitlines()[-1] == "False []"
    assert done.stderr.count("nothing is recorded: no C++ compiler was found") == 1


def test_a_compiler_that_fails(empty_cache):
    done = cli.commlens_cli("build", env=empty_cache | {"CXX": "false"}, status=2)
    [log] = empty_cache["COMMLENS_CACHE_DIR"].glob("*/build.log")
    assert f"the compiler's output is in {log}" in done.stderr


def test_a_cache_that_cannot_be_written():
    done = cli.commlens_cli("build", env={"COMMLENS_CACHE_DIR": "/proc/nowhere"}, status=2)
    assert "Set COMMLENS_CACHE_DIR" in done.stderr


@pytest.mark.slow
def test_a_torch_without_the_private_member_that_we_read_loses_only_that(empty_cache, tmp_path):
    simulation.require()
    shutil.copytree(
        Path(torch.__file__).with_name("include"), tmp_path / "include", copy_function=os.symlink
    )
    header = tmp_path / "include/ATen/core/ivalue_inl.h"
    text = header.read_text()
    header.unlink()
    header.write_text(re.sub(r"\bevents_\b", "fences_", text))
    source = f"""
        from commlens.capture import build
        usual = build.cmake_options
        build.cmake_options = lambda: [*usual(), "-DCOMMLENS_TORCH_INCLUDE={tmp_path}/include"]
        import commlens, torch.distributed as dist
        from support import simulation
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        simulation.attach()
        simulation.all_reduce()
        for _ in range(2):
            simulation.all_reduce(async_op=True)
        print([event.timing for event in simulation.settled()])
    """
    env = empty_cache | {"COMMLENS_DEVICE_TIMING": 1, "PYTHONPATH": cli.ROOT / "tests"}
    done = cli.python(source, env=env, timeout=900)
    assert done.stdout == "['device', 'launch', 'launch']\n"
    assert done.stderr.count("so DDP's are not") == 1
