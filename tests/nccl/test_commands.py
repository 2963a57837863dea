"""The commands that run ops themselves, and `run` around a job, on NCCL."""

import json
import sys

import pytest

import commlens
from support import cli, emulator

pytestmark = pytest.mark.timed

TWO_HOSTS = [*cli.TORCHRUN, "--nproc-per-node", 2, "--no-python", cli.ROOT / "tests/gpu/own-host"]
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo"}


def on_two_ranks(*arguments):
    command = sys.executable, "-m", "commlens", *arguments, "--backend", "nccl", "--json"
    return json.loads(cli.run(*TWO_HOSTS, *command, env=LOOPBACK).stdout)


def test_doctor(gpu):
    done = cli.run(sys.executable, "-m", "commlens", "doctor", "--backend", "nccl", "--json")
    checks = [(each["backend"], each["status"]) for each in json.loads(done.stdout)["checks"][1:]]
    assert checks == [("nccl", "passed")] * 5 + [("nccl with the plugin", "passed")] * 5


def test_bench(gpu):
    results = on_two_ranks("bench", "-b", "256K", "-e", "256K", "--no-flops")["results"]
    assert len(results) >= 5 and not any(each["wrong"] for each in results)
    if emulator.is_present():  # whose links move 20 MB/s
        assert all(0 < each["busbw_bytes_per_s"] <= 20e6 for each in results)


def test_a_job_whose_gpu_is_late_once_is_not_ended_and_can_be_replayed(gpu, tmp_path):
    """The other rank's GPU waits in one op, while its host has run ahead to those behind it."""
    source = """
        import os, torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        torch.cuda.set_device(rank % torch.cuda.device_count())
        dist.init_process_group("nccl")
        first, second = torch.ones(2, 1024, device="cuda")
        for step in range(8):
            torch.cuda._sleep(6 * 10**9 if (rank, step) == (1, 4) else 10**6)
            work = dist.all_reduce(first, async_op=True)
            torch.cuda._sleep(10**6)
            work.wait()
            dist.all_reduce(second)
            second[0].item()
        dist.destroy_process_group()
    """
    script, records = cli.write_script(tmp_path / "job.py", source), tmp_path / "records"
    run = sys.executable, "-m", "commlens", "run", "-o", records, "--on-hang", "kill"
    done = cli.run(*run, "--", *TWO_HOSTS, sys.executable, script, env=LOOPBACK)
    assert "deadlock" not in done.stderr
    assert commlens.load(records).events["status"].to_list() == ["ok"] * 32
    replayed = on_two_ranks("replay", records)
    assert (replayed["operations"], replayed["warnings"]) == (16, [])
