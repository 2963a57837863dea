"""When the hook can't be built, the message says what to do, and the job goes on."""

import pytest

from support import cli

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
