"""Whatever becomes of the directory or its files, the job goes on."""

import contextlib
import os
import select
import signal
import subprocess
import sys

import pytest

import commlens
from commlens.errors import InputError
from commlens.readers.records.file import open_record
from commlens.record.layout import Keeping
from support import cli
from support.ranks import wait_until

pytestmark = pytest.mark.usefixtures("hook_built")

JOB = """if True:
    import commlens, os, signal, sys, torch, torch.distributed as dist
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, lambda *_: print("a child ended"))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for line in sys.stdin:
        for _ in range(int(line)):
            dist.all_reduce(torch.ones(1))
        print("done", flush=True)
    os._exit(0)
"""


class Job:
    def __init__(self, directory, *prefix):
        self.directory = directory
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        env = cli.environment({"COMMLENS_DIR": directory})
        self.process = subprocess.Popen([*prefix, sys.executable, "-c", JOB], env=env, **pipes)

    def run(self, ops):
        self.process.stdin.write(b"%d\n" % ops)
        self.process.stdin.flush()
        assert select.select([self.process.stdout], [], [], 60)[0], "the job is held up"
        assert self.process.stdout.readline() == b"done\n"

    def end(self):
        errors = self.process.communicate(timeout=20)[1].decode()
        assert self.process.returncode == 0, errors
        return [line for line in errors.splitlines() if "commlens" in line]

    @property
    def file(self):
        return open_record(wait_until(lambda: next(self.directory.glob("rank-*"), None)))

    def is_saved(self):
        with contextlib.suppress(InputError):  # a truncated file isn't written again at once
            return self.file.header.keeping is Keeping.FINAL

    def saved_events(self):
        wait_until(self.is_saved)
        return len(commlens.load(self.directory).events)


@pytest.fixture
def disk(tmp_path):
    image, mounted = tmp_path / "image", tmp_path / "disk"
    mounted.mkdir()
    script = 'mkfs.ext4 -q "$0" 32M && mount -o loop "$0" "$1"'
    if (done := cli.run("sh", "-c", script, image, mounted, status=None)).returncode:
        pytest.skip(f"a file system to freeze needs root and a loop device: {done.stderr.strip()}")
    yield mounted
    cli.run("fsfreeze", "--unfreeze", mounted, status=None)
    cli.run("umount", "--lazy", mounted)


def test_a_job_runs_is_seen_alive_and_exits_on_a_frozen_disk(disk):
    job = Job(disk)
    job.run(10)
    cli.run("fsfreeze", "--freeze", disk)
    job.run(30_000)  # more than was set aside
    check = commlens.load(disk).check()
    assert (check.findings, check.states, check.events) == ((), {"running": (0,)}, 30_010)
    assert job.end() == []
    cli.run("fsfreeze", "--unfreeze", disk)
    assert job.saved_events() == 30_010


def test_a_job_starts_on_a_frozen_disk(disk):
    cli.run("fsfreeze", "--freeze", disk)
    job = Job(disk / "records", cli.COMMLENS, "run", "-o", disk / "records", "--")
    job.run(10)
    job.end()
    cli.run("fsfreeze", "--unfreeze", disk)
    assert job.saved_events() == 10


@pytest.mark.parametrize(("limit", "complaint"), [(200_000, "can't grow"), (1000, "is in memory")])
def test_a_limit_on_file_sizes_costs_a_warning(tmp_path, limit, complaint):
    job = Job(tmp_path, "prlimit", f"--fsize={limit}")
    job.run(10_000)
    [warning] = job.end()
    assert complaint in warning and "File too large" in warning


def test_a_truncated_record_is_written_again(tmp_path):
    job = Job(tmp_path)
    job.run(3000)
    os.truncate(job.file.path, 0)
    job.run(3000)
    assert job.end() == []
    assert job.saved_events() == 6000


@pytest.mark.parametrize(
    "sizes",
    [(0,), (20_000,), (0, 4 << 20), (20_000, 4 << 20)],
    ids=["emptied", "shortened", "emptied-and-grown-again", "shortened-and-grown-again"],
)
def test_a_record_that_outgrows_its_truncated_file_is_written_again(tmp_path, sizes):
    job = Job(tmp_path)
    job.run(3000)
    wait_until(lambda: job.file.header.events == 3000)
    path, keeper = job.file.path, job.file.header.keeper_pid
    os.kill(keeper, signal.SIGSTOP)
    try:
        job.run(6000)  # so that the keeper's next move is to set more space aside
        for size in sizes:
            os.truncate(path, size)
    finally:
        os.kill(keeper, signal.SIGCONT)
    wait_until(lambda: path.stat().st_size > 20_000)
    assert job.end() == []
    assert job.saved_events() == 9000


def test_the_last_op_is_saved_after_sigkill_to_the_whole_group(tmp_path):
    job = Job(tmp_path, "setsid")
    job.run(7)
    os.killpg(job.process.pid, signal.SIGKILL)
    job.process.communicate()
    assert len(commlens.load(tmp_path).events) == job.saved_events() == 7


def test_a_keeper_that_is_killed_costs_a_warning(tmp_path):
    job = Job(tmp_path)
    job.run(1)
    os.kill(job.file.header.keeper_pid, signal.SIGKILL)
    assert b"is not up to date" in job.process.stderr.readline()
    job.run(1)
    job.end()
