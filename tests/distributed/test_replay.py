"""A recorded replay has the ops of the original."""

import json
import os
import time

import pytest
import torch
import torch.distributed as dist

import commlens
from support import cli
from support.every_op import run_every_op
from support.training import train_ddp, train_fsdp, train_pipeline

pytestmark = pytest.mark.timed

SAME = ["rank", "op", "group", "group_size", "bytes", "peer", "root", "tag", "dtype", "step"]


def experts(rank):
    pair = dist.new_group([0, 2])
    for step in range(3):
        counts = torch.randint(4, (3, 3), generator=torch.Generator().manual_seed(step))
        sent, received = counts[rank].tolist(), counts[:, rank].tolist()
        given, taken = torch.ones(sum(sent), 8), torch.ones(sum(received), 8)
        work = dist.all_to_all_single(taken, given, received, sent, async_op=True)
        if rank != 1:
            dist.all_reduce(torch.ones(5), dist.ReduceOp.MAX, pair)
        time.sleep(0.05)
        work.wait()
        commlens.step()


def replay(source, directory, *options):
    done = cli.commlens_cli("replay", source, "--json", *options, env={"COMMLENS_DIR": directory})
    return json.loads(done.stdout), commlens.load(directory).events


@pytest.mark.parametrize(
    ("job", "size"),
    [(train_ddp, 2), (train_fsdp, 2), (train_pipeline, 2), (experts, 3), (run_every_op, 3)],
)
def test_the_same_ops_groups_and_bytes_in_the_same_order(run_job, tmp_path, job, size):
    run_job(job, size, {"COMMLENS_DIR": tmp_path / "job"})
    original = commlens.load(tmp_path / "job")
    result, replayed = replay(tmp_path / "job", tmp_path / "replay", "--nproc", size)
    names = [*SAME, "reduce_op", "input_splits", "output_splits"]
    if job is not run_every_op:  # whose coalesced gathers are made flat
        names += ["input_shapes", "output_shapes", "async_op"]
    assert replayed.select(names).rows() == original.events.select(names).rows()
    assert result["operations"] == sum(row.count for row in original.report().ops)
    assert result["iteration_s"] > 0 and result["busbw_bytes_per_s"] > 0


def test_from_a_trace_under_a_launcher_with_gaps_and_a_profile(run_job, tmp_path):
    def job(rank):
        with commlens.profile(tmp_path / "trace", active=3):
            experts(rank)

    run_job(job, 3)
    options = ["--keep-gaps", "--replays", 3, "--profile", 1, "--profile-dir", tmp_path / "profile"]
    launcher = [*cli.TORCHRUN, "--nproc-per-node", 3, "-m", "commlens"]
    done = cli.run(
        *launcher, "replay", tmp_path / "trace", "--no-reuse-tensors", "--json", *options
    )
    result = json.loads(done.stdout)
    assert (result["steps"], len(result["replay_s"])) == (3, 3) and result["iteration_s"] > 0.04
    original, profiled = (commlens.load(tmp_path / name).events for name in ("trace", "profile"))
    assert profiled.select(SAME).rows() == original.select(SAME).rows()


@pytest.mark.smoke
def test_a_job_that_died_can_be_replayed_up_to_there(run_job, tmp_path):
    def job(rank):
        for step in range(3):
            if (rank, step) != (1, 2):
                dist.all_reduce(torch.ones(4), async_op=step == 2)
            commlens.step()

    run_job(job, 2, {"COMMLENS_DIR": tmp_path / "job"})
    refusal = cli.commlens_cli("replay", tmp_path / "job", status=2).stderr
    assert "can't be replayed" in refusal and "all_reduce" in refusal
    _, replayed = replay(tmp_path / "job", tmp_path / "replay", "--steps", "0-1")
    assert replayed["step"].to_list() == [0, 1] * 2


def write_pair(writers, directory, ops, size=2, finished=True):
    for rank in range(2):
        writer = writers.open(directory, rank=rank, world_size=size)
        for index, fields in enumerate(ops(rank)):
            ticket = writer.begin(seq=1, launch_ns=1000 * index, **fields)
            if finished:
                writer.end(ticket, 1000 * index + 500, blocked_ns=1000 * index)
        writer.leave(10**11, 0 if finished else None)


REFUSALS = {
    "there is no usable record of rank 2": {"ops": lambda _: [{}], "size": 3},
    "wait for each other in different ops": {
        "ops": lambda rank: [{"group": "ab"[rank]}],
        "finished": False,
    },
    "disagree on the shape": {
        "ops": lambda rank: [{"shape": (4 + rank,), "size_bytes": 16 + 4 * rank}]
    },
    "of memory for 2 ranks": {"ops": lambda _: [{"shape": (2**42,), "size_bytes": 2**44}]},
    "on mpi it could deadlock: ranks 0-1": {
        "ops": lambda rank: [{"op": op, "peer": 1 - rank} for op in ("send", "recv")]
    },
    "it has 2 ranks, and not 4": {"ops": lambda _: [{}]},
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_it_is_refused_before_anything_is_sent(writers, tmp_path, cause):
    write_pair(writers, tmp_path, **REFUSALS[cause])
    options = ["--backend", "mpi"] * ("mpi" in cause) + ["--nproc", 4] * ("not 4" in cause)
    done = cli.commlens_cli(
        "replay", tmp_path, *options, env={"COMMLENS_DIR": tmp_path / "new"}, status=2
    )
    assert (
        done.stderr.startswith(f"commlens: {tmp_path} can't be replayed: ") and cause in done.stderr
    )
    assert not os.path.exists(tmp_path / "new")
