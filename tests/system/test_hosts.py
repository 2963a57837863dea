"""Jobs across hosts, which die, are cut off or have a slow link."""

import json
import shutil
import sys
import time

import pytest

import commlens
from commlens.readers.records.file import open_record
from support import cli
from support.hosts import cluster, launch
from support.ranks import wait_until

pytestmark = pytest.mark.usefixtures("hook_built")

JOB = """
import os, time, torch, torch.distributed as dist, commlens

def main(local):
    ranks = int(os.environ["RANKS"])
    rank, size = ranks * int(os.environ["HOST_INDEX"]) + local, ranks * int(os.environ["HOSTS"])
    dist.init_process_group("gloo", rank=rank, world_size=size)
    here = os.path.dirname(__file__)
    while True:
        time.sleep(0.02)
        while rank == 3 and os.path.exists(f"{here}/hang"):
            time.sleep(0.05)
        dist.all_reduce(torch.ones(100))
        commlens.step()

torch.multiprocessing.start_processes(main, nprocs=int(os.environ["RANKS"]), start_method="fork")
"""


def script(directory):
    return cli.write_script(directory / "train.py", JOB)


def await_steps(directories, ranks, steps=10):
    def ready():
        paths = [path for each in set(directories) for path in each.glob("rank-*")]
        return sum(open_record(path).header.steps >= steps for path in paths) == ranks

    wait_until(ready, 120)


def gathered(directories, into):
    for directory in directories:
        shutil.copytree(directory, into, dirs_exist_ok=True)
    return into


def summary(check):
    return [(each.kind, each.ranks, each.hosts, each.suspected) for each in check.findings]


def test_the_survivors_of_a_host_whose_records_are_elsewhere_are_not_blamed(tmp_path):
    directories = [tmp_path / "a", tmp_path / "b"]
    with cluster(2, tmp_path) as hosts:
        survivor, _ = launch(hosts, script(tmp_path), directories)
        await_steps(directories, 4)
        hosts[1].kill()
        errors = survivor.communicate(timeout=120)[1]
    assert "suspected missing: Ranks 2-3 took part earlier but have no record here" in errors
    assert "Copy all hosts' records into one directory" in errors
    assert summary(commlens.load(directories[0]).check()) == [("missing", (2, 3), (), True)]

    together = gathered(directories, tmp_path / "all")
    done = cli.commlens_cli("check", together, "--hosts", status=1)
    assert done.stdout == "node1\n"


def test_copies_are_judged_as_of_their_time_and_a_dead_host_is_one_finding(tmp_path):
    shared = [tmp_path / "shared"] * 2
    with cluster(2, tmp_path) as hosts:
        survivor, _ = launch(hosts, script(tmp_path), shared)
        await_steps(shared, 4)
        assert commlens.load(shared[0]).check().states == {"running": (0, 1, 2, 3)}
        gathered(shared, tmp_path / "healthy")
        (tmp_path / "hang").touch()
        wait_until(lambda: commlens.load(shared[0]).check(1.5).findings)
        gathered(shared, tmp_path / "hung")
        (tmp_path / "hang").unlink()
        healthy = commlens.load(tmp_path / "healthy").check(1)
        hosts[1].kill()
        survivor.wait(120)

    assert (healthy.findings, healthy.states) == ((), {"saved": (0, 1, 2, 3)})
    assert "are copies of running ones" in healthy.warnings[0]
    assert summary(commlens.load(tmp_path / "hung").check(1)) == [
        ("missing", (3,), ("node1",), True)
    ]
    dead = commlens.load(shared[0]).check()
    assert summary(dead) == [("dead", (2, 3), ("node1",), False)]
    assert dead.findings[0].message.startswith("Ranks 2-3 (all of node1) were killed")


def test_a_host_that_is_cut_off_is_a_network_fault_and_no_other_host_is_blamed(tmp_path):
    shared = [tmp_path / "shared"] * 4
    with cluster(4, tmp_path) as hosts:
        launch(hosts, script(tmp_path), shared, 1)
        await_steps(shared, 4)
        hosts[2].cut_off()
        wait_until(lambda: commlens.load(shared[0]).check(1).findings)
        time.sleep(1)
        check = commlens.load(shared[0]).check(1)
    [finding] = check.findings
    assert finding.kind == "stalled" and finding.suspected
    assert "network" in finding.message
    assert check.hosts_at_fault in ([], ["node2"])


def test_bench_finds_the_host_with_a_slow_link(tmp_path):
    with cluster(4, tmp_path) as hosts:
        hosts[2].limit("100mbit")
        command = [sys.executable, "-m", "commlens", "bench", "--pairs", "--backend=gloo"]
        command += ["--ops=all_reduce", "--no-flops", "-n5", "-w1", "-o", tmp_path / "bench.json"]
        place = {"WORLD_SIZE": 4, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        ranks = [each.start(*command, env=place | {"RANK": at}) for at, each in enumerate(hosts)]
        text, errors = ranks[0].communicate(timeout=200)
    assert "node2 is slow: " in text, text + errors
    network = json.loads((tmp_path / "bench.json").read_text())["network"]
    assert network["slow_hosts"] == ["node2"]
    assert network["bytes_per_s"][2][0] == pytest.approx(12.5e6, rel=0.5)
