"""The recipe in examples/, under a real Slurm on three hosts."""

import re

import pytest

from support import cli
from support.slurm import slurm

pytestmark = pytest.mark.usefixtures("hook_built")

TRAIN = """
    import os, signal, subprocess, time, torch, torch.distributed as dist
    from pathlib import Path
    from commlens.readers.records.file import open_record
    dist.init_process_group("gloo")
    job, host = os.environ["SLURM_JOB_ID"], os.uname().nodename
    with open(f"asked-{job}-{host}", "w") as asked:
        subprocess.run(["scontrol", "show", "job", job], stdout=asked)
    for step in range(20):
        if (job, host, step) == ("1", "node1", 10):
            time.sleep(600)
        if (job, host, step) == ("2", "node1", 10):  # as when the host goes down
            [record] = Path("commlens-records/2").glob("*.node1.*")
            for pid in (open_record(record).header.keeper_pid, os.getpid()):
                os.kill(pid, signal.SIGKILL)
        if (job, host, step) == ("3", "node2", 10):
            raise KeyError("label")
        time.sleep(0.01)
        dist.all_reduce(torch.ones(1))
"""


def test_a_job_is_submitted_again_as_it_was_and_only_a_lost_host_is_excluded(tmp_path):
    script = cli.write_script(tmp_path / "train.py", TRAIN)
    with slurm(tmp_path) as (hosts, env):
        env |= {"RANKS_PER_HOST": 1, "STUCK_AFTER": 20}
        submit = [
            'cd "$0" && sbatch --nodes=2 -p training -A lab --gres=gpu:2 --time=17 "$@"',
            tmp_path,
            cli.ROOT / "examples/requeue.sbatch",
        ]
        hosts[0].run("sh", "-c", *submit, script, env=env)
        queue = "while squeue -h | grep -q .; do sleep 1; done"
        hosts[0].run("sh", "-c", queue, env=env)
    asked = {path.name: set(path.read_text().split()) for path in tmp_path.glob("asked-*")}
    ran_on = ["1-node0", "1-node1", "2-node0", "2-node1", "3-node0", "3-node2"]
    assert sorted(asked) == [f"asked-{each}" for each in ran_on]
    assert "ExcNodeList=(null)" in asked["asked-2-node0"]
    last = asked["asked-3-node0"]
    assert {"Partition=training", "Account=lab", "TimeLimit=00:17:00", "ExcNodeList=node1"} <= last
    assert any(re.fullmatch("TresPerNode=.*gpu.2", each) for each in last)
    log = (tmp_path / "slurm-1.out").read_text()
    assert log.count("the job hangs, and is being ended") == 1 and "on node1" in log
    assert log.count("Exited with exit code 75") == 2
    assert "KeyError" in (tmp_path / "slurm-3.out").read_text()
