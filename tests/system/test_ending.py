"""`commlens run --on-hang kill` ends its own hung job, and no other."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support import cli
from support.ranks import wait_until

pytestmark = pytest.mark.usefixtures("hook_built")

STUCK_AFTER_S = 4
JOB = """
    import os, sys, time, torch, torch.distributed as dist

    def main(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        other = dist.new_group()
        while True:
            for _ in range(100 * rank):  # short sleeps, so that a suspension is not work
                time.sleep(0.01)
            orders = torch.tensor([os.path.exists(name) * 1.0 for name in ("stop", "hang")])
            dist.all_reduce(orders)
            if orders[0]:
                return
            if orders[1]:
                dist.barrier(other if rank else None)

    if "RANK" in os.environ:
        main(int(os.environ["RANK"]))
    else:
        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


@pytest.fixture
def start(tmp_path):
    """Each job has a folder of its own to work in. All record into one, and meet in a `store`."""
    script = cli.write_script(tmp_path / "train.py", JOB)

    def start(name, *, hangs=False, env=None):
        (home := tmp_path / name).mkdir(exist_ok=True)
        if hangs:
            (home / "hang").touch()
        options = "--on-hang=kill", "--grace=1", f"--stuck-after={STUCK_AFTER_S}"
        command = [cli.COMMLENS, "run", "-o", tmp_path / "out", *options, sys.executable, script]
        pipes = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        run = subprocess.Popen(command, cwd=home, env=cli.environment(env), **pipes)
        stack.enter_context(run)
        stack.callback(lambda: run.poll() is None and os.killpg(run.pid, signal.SIGKILL))
        return run

    with contextlib.ExitStack() as stack:
        yield start


def await_monitor(run):
    def monitors():
        children = psutil.Process(run.pid).children()
        return [each for each in children if "commlens.commands.monitor_process" in each.cmdline()]

    [monitor] = wait_until(monitors)
    time.sleep(2)  # for its first looks
    return monitor


def test_of_two_jobs_in_one_directory_only_the_hung_one_is_ended_or_spoken_of(start, tmp_path):
    healthy = start("healthy")
    hung = [start("hung", hangs=True, env={"RANK": rank, "WORLD_SIZE": 2}) for rank in range(2)]
    errors = [run.communicate(timeout=120)[1] for run in hung]
    assert [run.returncode for run in hung] == [75, 75]
    assert [each.count("the job hangs, and is being ended") for each in errors] == [1, 0]

    time.sleep(2)  # in which it would have heard of the other's end
    (tmp_path / "healthy/stop").touch()
    errors = healthy.communicate(timeout=60)[1]
    assert healthy.returncode == 0 and "commlens: the job" not in errors
    assert "made 2 records" in errors


@pytest.mark.parametrize("how", ["every process", "Ctrl-Z"])
def test_a_job_that_was_suspended_goes_on(start, tmp_path, how):
    run = start("job")
    monitor = await_monitor(run)

    def send(number):
        os.killpg(run.pid, number)
        if how == "every process":
            monitor.send_signal(number)

    send(signal.SIGSTOP)
    time.sleep(STUCK_AFTER_S + 1)
    send(signal.SIGCONT)
    time.sleep(2)
    (tmp_path / "job/stop").touch()
    errors = run.communicate(timeout=60)[1]
    assert run.returncode == 0 and "commlens: the job" not in errors


def test_the_time_in_which_run_alone_is_stopped_does_not_count(start, tmp_path):
    run = start("job")
    await_monitor(run)
    run.send_signal(signal.SIGSTOP)
    (tmp_path / "job/hang").touch()
    time.sleep(STUCK_AFTER_S + 3)
    run.send_signal(signal.SIGCONT)
    resumed_s = time.monotonic()
    assert run.wait(60) == 75
    assert time.monotonic() - resumed_s > STUCK_AFTER_S - 1
