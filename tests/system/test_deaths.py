"""Who died first, under real launchers, and whatever the wall clock does."""

import sys

import pytest

import commlens
from support import cli, kills, native

pytestmark = pytest.mark.usefixtures("hook_built")

STEPPING_CLOCK = """
    #include <dlfcn.h>
    #include <stdlib.h>
    #include <time.h>
    extern "C" int clock_gettime(clockid_t clock, timespec* time) {
      static auto real = (int (*)(clockid_t, timespec*))dlsym(RTLD_NEXT, "clock_gettime");
      const int result = real(clock, time);
      if (const char* step = getenv("CLOCK_STEP_S"); step && clock == CLOCK_REALTIME) {
        time->tv_sec += atoi(step);
      }
      return result;
    }
"""
STEPPED_JOB = """
    import os, signal, sys, time, torch, torch.distributed as dist

    def main(rank):
        os.environ["CLOCK_STEP_S"] = str(-3600 * int(sys.argv[1]) - 30 * (rank == 2))
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=3)
        dist.barrier()
        os.environ["CLOCK_STEP_S"] = str(-3600 * int(sys.argv[1]) - 60)
        time.sleep(0.3)
        dist.barrier()
        if rank == int(sys.argv[1]):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60)

    torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
"""


@pytest.mark.parametrize("launcher", kills.LAUNCHERS)
def test_the_rank_that_was_killed_is_named_alone_and_its_host_is_not(tmp_path, launcher):
    victim, [finding] = kills.killed_job(launcher, 0, tmp_path)
    assert (finding.kind, finding.ranks, finding.faulty_hosts) == ("dead", (victim,), ())


def test_where_all_were_killed_no_rank_is_sure_to_have_been_first(tmp_path):
    _, [finding] = kills.killed_job("fork", 0, tmp_path, everyone=True)
    assert (finding.kind, finding.suspected, finding.faulty_hosts) == ("dead", True, ())


def test_a_wall_clock_that_steps_back_changes_no_order(tmp_path):
    source = cli.write_script(tmp_path / "clock.cpp", STEPPING_CLOCK)
    env = {"LD_PRELOAD": native.compile_library(tmp_path / "clock.so", [source])}
    script = cli.write_script(tmp_path / "train.py", STEPPED_JOB)
    for victim in (0, 1):
        (tmp_path / "store").unlink(missing_ok=True)
        cli.commlens_cli(
            "run", "-o", "out", sys.executable, script, victim, env=env, cwd=tmp_path, status=1
        )
    for victim in (0, 1):
        check = commlens.load(tmp_path / "out", attempt=victim + 1).check()
        assert f"attempt {victim + 1} of 2" in check.warnings[0]
        assert [(each.kind, each.ranks) for each in check.findings] == [("dead", (victim,))]
