"""The recipe in examples/, under a real Slurm on three hosts."""

import os
import shutil
from pathlib import Path

import pytest

from support import cli
from support.hosts import cluster
from support.ranks import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("hook_built")]

TRAIN = """
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    host = os.uname().nodename
    for step in range(20):
        time.sleep(600 if (host, step) == ("node1", 10) else 0.01)
        dist.all_reduce(torch.ones(1))
    open(f"done-{host}", "w").close()
    dist.destroy_process_group()
"""
CONFIGURATION = """
    ClusterName=test
    SlurmctldHost=node0(10.0.0.1)
    AuthType=auth/munge
    AuthInfo=socket={home}/munge
    SlurmUser=root
    StateSaveLocation={home}
    SlurmdSpoolDir={home}/%n
    SlurmctldPidFile={home}/controller.pid
    SlurmdPidFile={home}/%n.pid
    SlurmctldLogFile={home}/controller.log
    SlurmdLogFile={home}/%n.log
    ProctrackType=proctrack/linuxproc
    MailProg=/bin/true
    ReturnToService=2
    NodeName=node[0-2] NodeAddr=10.0.0.[1-3]
    PartitionName=all Nodes=ALL Default=YES
"""


def test_a_hung_job_is_submitted_again_without_the_host_at_fault(tmp_path):
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged"])):
        pytest.skip("Slurm is not installed")
    script = cli.write_script(tmp_path / "train.py", TRAIN)
    env = {
        "SLURM_CONF": cli.write_script(
            tmp_path / "slurm.conf", CONFIGURATION.format(home=tmp_path)
        ),
        "PATH": f"{Path(cli.COMMLENS).parent}:{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "eth0",
        "RANKS_PER_HOST": 1,
        "STUCK_AFTER": 25,
    }
    (tmp_path / "key").write_bytes(os.urandom(32))
    with cluster(3, tmp_path) as hosts:
        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        hosts[0].start(
            "munged", "-Ff", *(f"--{key}={tmp_path / name}" for key, name in files.items())
        )
        wait_until((tmp_path / "munge").exists)
        hosts[0].start("sh", "-c", "slurmctld -D >/dev/null 2>&1", env=env)
        for host in hosts:
            host.start("sh", "-c", "slurmd -D >/dev/null 2>&1", env=env)
        submit = [
            'cd "$0" && sbatch --nodes=2 "$@"',
            tmp_path,
            cli.ROOT / "examples/requeue.sbatch",
        ]
        wait_until(
            lambda: hosts[0].run("sinfo", "-ho%D%t", env=env, status=None).stdout == "3idle\n"
        )
        hosts[0].run("sh", "-c", *submit, script, env=env)
        wait_until(lambda: len(list(tmp_path.glob("done-*"))) == 2, 300)
    assert {path.name for path in tmp_path.glob("done-*")} == {"done-node0", "done-node2"}
    log = (tmp_path / "slurm-1.out").read_text()
    assert log.count("the job hangs, and is being ended") == 1 and "on node1" in log
    assert log.count("Exited with exit code 75") == 2
