"""A real Slurm cluster of three hosts, with two made-up GPUs each."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from support import cli
from support.hosts import cluster
from support.ranks import wait_until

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
    SelectType=select/cons_tres
    GresTypes=gpu
    NodeName=node[0-2] NodeAddr=10.0.0.[1-3] Gres=gpu:2
    PartitionName=all Nodes=ALL Default=YES
    PartitionName=training Nodes=ALL
"""


@contextlib.contextmanager
def slurm(home):
    """Gives the hosts once all are idle, and the environment that Slurm's commands need there."""
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged"])):
        pytest.skip("Slurm is not installed")
    env = {
        "SLURM_CONF": cli.write_script(home / "slurm.conf", CONFIGURATION.format(home=home)),
        "PATH": f"{Path(cli.COMMLENS).parent}:{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "eth0",
    }
    (home / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    (home / "key").write_bytes(os.urandom(32))
    with cluster(3, home) as hosts:
        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        hosts[0].start("munged", "-Ff", *(f"--{key}={home / name}" for key, name in files.items()))
        wait_until((home / "munge").exists)
        hosts[0].start("sh", "-c", "slurmctld -D >/dev/null 2>&1", env=env)
        for host in hosts:
            host.start("sh", "-c", "slurmd -D >/dev/null 2>&1", env=env)
        wait_until(
            lambda: (
                hosts[0].run("sinfo", "-pall", "-ho%D%t", env=env, status=None).stdout == "3idle\n"
            )
        )
        yield hosts, env
