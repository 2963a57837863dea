"""`commlens run` and `commlens top` on jobs that stick or fail, under a real launcher."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
import time

import pytest

from support import cli
from support.ranks import wait_until

pytestmark = pytest.mark.usefixtures("hook_built")

TRAIN = """
    import os, signal, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    while True:
        time.sleep(0.05 if rank == 1 else 0.01)
        while rank == 1 and os.path.exists("hang"):
            time.sleep(0.05)
        if rank == 1 and os.path.exists("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(torch.ones(1000))
"""


class Terminal:
    def __init__(self, *command):
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, 140, 0, 0))
        env = cli.environment({"TERM": "xterm", "COLUMNS": 140, "LINES": 30})
        self.process = subprocess.Popen(
            list(map(str, command)), stdin=theirs, stdout=theirs, stderr=theirs, env=env
        )
        os.close(theirs)

    def expect(self, pattern):
        shown, deadline_s = b"", time.monotonic() + 90
        while not re.search(pattern, shown.decode(errors="replace")):
            assert time.monotonic() < deadline_s, shown[-4000:].decode(errors="replace")
            if select.select([self._ours], [], [], 1)[0]:
                shown += os.read(self._ours, 65536)


def test_a_job_is_watched_as_it_runs_sticks_goes_on_and_is_killed(tmp_path):
    script, out, log = (
        cli.write_script(tmp_path / "train.py", TRAIN),
        tmp_path / "out",
        tmp_path / "log",
    )
    out.mkdir()
    top = Terminal(cli.COMMLENS, "top", out, "--stuck-after", "1", "--interval", "0.5")
    top.expect("Waiting for the job")
    command = [cli.COMMLENS, "run", "-o", out, "--stuck-after", "2", "--", *cli.TORCHRUN]
    with log.open("w") as errors:
        run = subprocess.Popen(
            [*command, "--nproc-per-node=3", script], stderr=errors, cwd=tmp_path
        )
    try:
        top.expect(r"Rank 1 holds the job up: .* a step, before all_reduce at train.py:11")
        top.expect(r"0 +in +all_reduce +default +train.py:11 +[\d.]+ ms +\d+ +[\d.]+ .B/s +\d+%")

        (tmp_path / "hang").touch()
        top.expect("suspected missing: Rank 1 is alive, but has not come to all_reduce")
        wait_until(lambda: "waiting:     ranks 0, 2 for" in log.read_text())
        (tmp_path / "hang").unlink()
        top.expect(r"running\. A step takes .*\s+(Rank 1 holds|No straggler)")
        assert "3 ranks: 3 running." in cli.commlens_cli("top", out).stdout

        (tmp_path / "die").touch()
        assert run.wait(90) == 1
        top.expect("dead: Rank 1 was killed")
        assert top.process.wait(60) == 0
    finally:
        for process in (run, top.process):
            process.send_signal(signal.SIGTERM)
            process.wait(60)
    stuck, failed = log.read_text().split("commlens: the command failed.")
    assert stuck.count("commlens: the job looks stuck, and is left running.") == 1
    assert "dead: Rank 1 was killed" in failed and "ended after: ranks 0, 2, not at fault" in failed


def test_top_needs_a_directory(tmp_path):
    assert "does not exist" in cli.commlens_cli("top", tmp_path / "none", status=2).stderr
