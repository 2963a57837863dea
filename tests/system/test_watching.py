"""`commlens run` and `commlens top` on jobs that stick or fail, under a real launcher."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import time

import pytest

import commlens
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
    top = Terminal(cli.COMMLENS, "top", out, "--stuck-after", "1", "--interval", "0.5")
    top.expect("Waiting for the job")
    command = [cli.COMMLENS, "run", "-o", out, "--stuck-after", "2", "--", *cli.TORCHRUN]
    with log.open("w") as errors:
        run = subprocess.Popen(
            [*command, "--nproc-per-node=3", script], stderr=errors, cwd=tmp_path
        )
    try:
        top.expect(r"Straggler: rank 1 is .* late per step for all_reduce at train.py:11")
        top.expect(r"0 +in +all_reduce +default +train.py:11 +[\d.]+ ms +\d+ +[\d.]+ .B/s +\d+%")

        (tmp_path / "hang").touch()
        top.expect("suspected missing: Rank 1 is alive, but has not reached all_reduce")
        wait_until(lambda: "Waiting:     ranks 0, 2 for" in log.read_text())
        (tmp_path / "hang").unlink()
        top.expect(r"running\. Step time is .*\s+Per step: .*\s+(Straggler: rank 1|No straggler)")
        assert "3 ranks: 3 running." in cli.commlens_cli("top", out).stdout

        (tmp_path / "hang").touch()
        wait_until(lambda: log.read_text().count("Waiting:     ranks 0, 2 for") == 2)
        (tmp_path / "hang").unlink()

        (tmp_path / "die").touch()
        assert run.wait(90) == 1
        top.expect("dead: Rank 1 was killed")
        assert top.process.wait(60) == 0
    finally:
        for process in (run, top.process):
            process.send_signal(signal.SIGTERM)
            process.wait(60)
    stuck, failed = log.read_text().split("commlens: the command failed.")
    assert stuck.count("commlens: the job looks stuck, and is left running.") == 2
    assert "dead: Rank 1 was killed" in failed and "Ended after: ranks 0, 2, not at fault" in failed


def test_one_screen_of_top_needs_a_directory(tmp_path):
    assert "does not exist" in cli.commlens_cli("top", tmp_path / "none", status=2).stderr


FORKED = """
    import os, signal, sys, time, torch, torch.distributed as dist

    def main(rank):
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # which torch sends when the parent has died
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        other = dist.new_group([0, 1])
        signal.signal(signal.SIGTERM, lambda *_: open(f"term-{rank}", "a").write("x"))
        for _ in range(5):
            dist.all_reduce(torch.ones(1))
        open("stuck", "w").close()
        if sys.argv[1] == "deadlock":
            dist.barrier(group=other if rank else None)
        while rank:
            time.sleep(0.05)
        dist.barrier()

    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


@pytest.mark.parametrize(
    ("fault", "stuck_after_s", "said"),
    [("deadlock", 9, "deadlock:"), ("absence", 6, "suspected")],
)
def test_a_hung_job_is_ended_only_after_its_time_however_sure(tmp_path, fault, stuck_after_s, said):
    script = cli.write_script(tmp_path / "$(touch hacked).py", FORKED)
    options = [
        "--on-hang=kill",
        "--grace=1",
        f"--stuck-after={stuck_after_s}",
        "--on-finding=cat >>told",
    ]
    command = ["run", "-o", "out", *options, "--", sys.executable, script, fault]
    errors = cli.commlens_cli(*command, cwd=tmp_path, status=75).stderr
    took_s = time.time() - (tmp_path / "stuck").stat().st_mtime
    assert took_s > stuck_after_s
    assert fault != "deadlock" or "will be ended after 9 s without progress" in errors
    assert f"is being ended. `commlens check out` says:\n\n{said}" in errors
    told = [json.loads(line) for line in (tmp_path / "told").read_text().splitlines()]
    [finding] = [each for each in told if each["type"] == "finding"]
    assert "$(touch hacked).py" in finding["site"] and not (tmp_path / "hacked").exists()
    assert fault == "deadlock" or (tmp_path / "term-1").read_text() == "x"
    after = commlens.load(tmp_path / "out").check()
    assert after.states == {"killed": (0, 1)} and after.findings[0].kind == finding["kind"]
    assert after.hosts_at_fault == []


def test_top_follows_a_restart_as_json(tmp_path):
    source = """
        import os, sys, time, torch, torch.distributed as dist
        restart, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{sys.argv[1]}{restart}", rank=rank, world_size=2)
        while not os.path.exists(f"{sys.argv[1]}-seen-{restart + 1}"):
            time.sleep(0.05)
        dist.barrier()
        os._exit(restart == 0 and rank == 1)
    """
    launch = [*cli.TORCHRUN, "--nproc-per-node=2", "--max-restarts=1"]
    launch += [cli.write_script(tmp_path / "train.py", source), tmp_path / "meet"]
    out, looks = tmp_path / "out", []
    with (
        subprocess.Popen([cli.COMMLENS, "top", out, "--json"], stdout=subprocess.PIPE) as top,
        subprocess.Popen([cli.COMMLENS, "run", "-o", out, "--", *launch]),
    ):
        for look in map(json.loads, top.stdout):
            looks.append(look)
            if look["states"] == {"running": 2}:
                (tmp_path / f"meet-seen-{look['attempt']}").touch()
    assert (looks[-1]["attempt"], looks[-1]["states"], top.returncode) == (2, {"exited": 2}, 0)
    assert [(rank["host"], rank["op"]) for rank in looks[-1]["ranks"]] == [
        (os.uname().nodename, "barrier")
    ] * 2
