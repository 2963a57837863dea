"""`report` on real Gloo jobs. Delays are long, so that a busy machine can't drown them."""

import inspect
import itertools
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import commlens
from commlens.views.terminal import report_text
from support import cli

pytestmark = pytest.mark.timed

STEPS = 8
DELAY_S = 0.15
WORK_S = 0.2


def assert_only_straggler(report, rank):
    assert [straggler.rank for straggler in report.stragglers] == [rank], report_text(report)
    [straggler] = report.stragglers
    assert straggler.delay_s / len(straggler.steps) == pytest.approx(DELAY_S, rel=0.1)
    return straggler


@pytest.mark.smoke
def test_ddp_with_one_slow_rank_and_no_marks(report_of):
    def train(rank, delay_s=DELAY_S):
        layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 200))
        model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
        for _ in range(STEPS):
            time.sleep(WORK_S + delay_s * (rank == 2))
            model(torch.ones(2, 64)).sum().backward()

    report, balanced = report_of(train, 3), report_of(lambda rank: train(rank, 0), 3)
    straggler = assert_only_straggler(report, 2)
    lines, first = inspect.getsourcelines(train)
    assert straggler.site == f"{__file__}:{first + len(lines) - 1}"
    assert (report.steps.source, balanced.stragglers) == ("inferred", ())
    assert straggler.expected_step_s == pytest.approx(balanced.steps.mean_s, rel=0.1)


def test_a_mesh_passes_the_wait_on(report_of):
    def job(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        for _ in range(STEPS):
            time.sleep(DELAY_S * (rank == 3))
            for name in ("tp", "dp"):
                time.sleep(WORK_S / 2)
                dist.all_reduce(torch.ones(4), group=mesh.get_group(name))
            commlens.step()

    assert assert_only_straggler(report_of(job, 4), 3).group == "mesh_tp"


@pytest.mark.smoke
def test_a_pipeline_with_one_slow_stage(report_of):
    def job(rank):
        for _ in range(STEPS):
            for towards in (1, 1, -1, -1):
                if 0 <= rank - towards < 3:
                    dist.recv(torch.ones(4), rank - towards)
                time.sleep(0.03 + DELAY_S / 4 * (rank == 1))
                if 0 <= rank + towards < 3:
                    dist.send(torch.ones(4), rank + towards)
            commlens.step()

    assert_only_straggler(report_of(job, 3), 1)


def test_clocks_in_time_namespaces(hook_built, tmp_path):
    unshare = ["unshare", "-r", "--time", "--fork", "--monotonic"]
    if subprocess.run([*unshare, "1", "true"], capture_output=True, check=False).returncode:
        pytest.skip("this needs time namespaces")
    source = f"""if True:
        import commlens, sys, time, torch, torch.distributed as dist
        store = "file://{tmp_path}/store"
        dist.init_process_group("gloo", store, rank=int(sys.argv[1]), world_size=3)
        for _ in range({STEPS}):
            time.sleep({WORK_S})
            for _ in range(20):
                dist.all_reduce(torch.ones(4))
            commlens.step()
        dist.destroy_process_group()
    """
    offsets_s = [0, 3, 7200]
    env = cli.environment({"COMMLENS_DIR": tmp_path / "records"})
    commands = [
        [*unshare, str(offset_s), sys.executable, "-c", source, str(rank)]
        for rank, offset_s in enumerate(offsets_s)
    ]
    ranks = [subprocess.Popen(command, env=env) for command in commands]
    assert [rank.wait(150) for rank in ranks] == [0] * 3

    report = commlens.load(tmp_path / "records").report()
    assert (report.stragglers, report.unused) == ((), {})
    for clock, offset_s in zip(report.clocks, offsets_s[1:], strict=True):
        assert clock.offset_s == pytest.approx(offset_s, abs=clock.error_s) and clock.error_s > 0


def test_ops_behind_one_another_are_queued_and_not_slow(report_of):
    def job(rank):
        tensors = [torch.ones(2**21) for _ in range(8)]
        dist.barrier()
        for _ in range(3):
            for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()
            commlens.step()

    report = report_of(job, 2)
    row, steps = report.ops[0], report.steps
    assert row.queue_s > row.transfer_s
    assert row.busbw_bytes_per_s.p50 > 2 * row.raw_busbw_bytes_per_s.p50
    assert steps.transfer_s <= steps.mean_s


def test_a_message_that_is_waited_for_late_has_no_transfer_time(report_of):
    def job(rank):
        dist.barrier()
        work = (dist.irecv if rank else dist.isend)(torch.ones(4), 1 - rank)
        time.sleep(0.3)
        work.wait()

    report = report_of(job, 2)
    messages = [row for row in report.ops if row.op != "barrier"]
    assert {
        (row.transfer_s, row.busbw_bytes_per_s, row.raw_busbw_bytes_per_s) for row in messages
    } == {(None,) * 3}
    assert report.unused == {"end_seen_late": 2}


def test_an_uneven_all_to_all(report_of):
    def job(rank):
        rows = [1, 40, 1]
        dist.all_to_all_single(
            torch.ones(3 * rows[rank], 5), torch.ones(42, 5), [rows[rank]] * 3, rows
        )

    report = report_of(job, 3)
    assert "rank 1 receives 1.56 KiB, 40 times the others' 40 B" in report_text(report)
    assert {(flow.sender, flow.receiver): flow.bytes for flow in report.traffic} == {
        (sender, receiver): 800 if receiver == 1 else 20
        for sender, receiver in itertools.permutations(range(3), 2)
    }


def test_a_late_launch_that_overlap_hides(report_of):
    def job(rank):
        for _ in range(STEPS):
            time.sleep(DELAY_S * rank)
            work = dist.all_reduce(torch.ones(4), async_op=True)
            time.sleep(0.3 - DELAY_S * rank)
            work.wait()
            commlens.step()

    report = report_of(job, 2)
    assert (report.stragglers, report.judged_steps) == ((), STEPS - 1)
    assert report.steps.overlapped_s > DELAY_S / 4 > report.steps.blocked_s


@pytest.mark.parametrize("op", ["send", "broadcast"])
def test_a_late_receiver_is_waited_for(report_of, op):
    def job(rank):
        for _ in range(STEPS):
            time.sleep(0.02 + DELAY_S * rank)
            if op == "send":
                (dist.recv if rank else dist.send)(torch.ones(4), 1 - rank)
            else:
                dist.broadcast(torch.ones(4), 0)
            commlens.step()

    report = report_of(job, 2)
    assert_only_straggler(report, 1)
    [row] = [row for row in report.ops if row.op == op]
    assert row.wait_s > 3 * row.transfer_s
