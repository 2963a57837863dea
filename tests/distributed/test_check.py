"""`check` on real Gloo jobs of three ranks, in which rank 1 is at fault."""

import contextlib
import ctypes
import datetime
import json
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import commlens
from support import cli
from support.cli import source_of
from support.hung_jobs import FOR_EVER_S, STUCK_S
from support.ranks import wait_until

pytestmark = pytest.mark.timed


def all_reduce(size=4, dtype=torch.float32, **options):
    return dist.all_reduce(torch.ones(size, dtype=dtype), **options)


def with_timeout(seconds):
    return dist.new_group(timeout=datetime.timedelta(seconds=seconds), group_desc="work")


def both_wait(finding):
    return finding.waiting == (0, 2)


@pytest.mark.smoke
@pytest.mark.parametrize("holds_the_gil", [False, True])
def test_a_rank_stuck_in_its_data_loader_is_missing(start, holds_the_gil):
    def program(rank):
        for step in range(3):
            if (rank, step) == (1, 2):
                (ctypes.PyDLL if holds_the_gil else ctypes.CDLL)(None).sleep(FOR_EVER_S)
            all_reduce()
            commlens.step()

    job = start(program)
    finding = job.finding(lambda found: both_wait(found) and found.seq == 4)
    assert (finding.kind, finding.ranks, finding.state) == ("missing", (1,), "running")
    assert finding.suspected and finding.waited_s >= STUCK_S
    assert (finding.op, finding.group) == ("all_reduce", "default")
    assert [(last.seq, last.step) for last in finding.last] == [(3, 1)]
    assert job.findings(stuck_after_s=100) == ()

    job.finding(lambda found: found.waited_s > 1)
    job.kill()
    [finding] = job.findings(stuck_after_s=100)
    assert (finding.kind, finding.ranks, finding.state) == ("missing", (1,), "killed")
    assert not finding.suspected and finding.ended_after == (0, 2)


@pytest.mark.smoke
def test_the_text_the_json_the_exit_status_and_the_reports_warning(start, tmp_path):
    job = start(lambda rank: os._exit(0) if rank == 1 else all_reduce())
    for process in job.processes:
        process.join()

    lines = cli.commlens_cli("check", tmp_path, status=1).stdout.splitlines()
    assert lines[0].startswith(
        "missing: Rank 1 exited without reaching all_reduce #2 on default at test_check.py:"
    )
    assert lines[1] == f"  At fault:    rank 1, pid {job.processes[1].pid} on {os.uname().nodename}"
    assert lines[2].startswith("  Last op:     rank 1 finished barrier #1 on default at")
    assert lines[3].startswith("  Waiting:     ranks 0, 2 for ")
    result = json.loads(cli.commlens_cli("check", tmp_path, "--json", status=1).stdout)
    assert result == commlens.load(tmp_path).check().to_dict()
    [finding] = result["findings"]
    fields = {"kind": "missing", "field": None, "ranks": [1], "waiting": [0, 2], "suspected": False}
    fields |= {"op": "all_reduce", "group": "default", "seq": 2, "state": "exited"}
    assert result["schema"] == 1 and {name: finding[name] for name in fields} == fields
    warning = commlens.load(tmp_path).report().warnings[0]
    assert warning == f"`commlens check` finds a fault: {finding['message']}"
    assert (
        "positive" in cli.commlens_cli("check", tmp_path, "--stuck-after", "nan", status=2).stderr
    )


@pytest.mark.smoke
def test_a_skipped_all_reduce_meets_the_barrier(start):
    def program(rank):
        if rank != 1:
            dist.all_reduce(torch.ones(4))
        dist.barrier()

    finding = start(program).finding(lambda found: found.ranks == (1,) and found.field)
    assert (finding.kind, finding.field, finding.seq) == ("mismatch", "op", 2)
    assert [(side.ranks, side.value, source_of(side.site)) for side in finding.sides] == [
        ((1,), "barrier", "dist.barrier()"),
        ((0, 2), "all_reduce", "dist.all_reduce(torch.ones(4))"),
    ]


@pytest.mark.parametrize("then", ["a barrier", "an exit", "other work"])
def test_one_of_two_like_all_reduces_is_skipped(start, then):
    def program(rank):
        group, first, second = with_timeout(2), torch.ones(4), torch.ones(4)
        for step in range(5):
            if (rank, step) != (1, 2):
                dist.all_reduce(first, group=group)
            dist.all_reduce(second, group=group)
        if then == "a barrier":
            dist.barrier(group)
        os._exit(0) if then == "an exit" else time.sleep(FOR_EVER_S)

    job = start(program)
    for rank in (0, 2):
        job.processes[rank].join(5)
    finding = job.finding()
    assert (finding.kind, finding.field, finding.ranks, finding.seq) == (
        "mismatch",
        "site",
        (1,),
        5,
    )
    assert [source_of(side.site)[16:21] for side in finding.sides] == ["secon", "first"]
    assert "left out 1 op" in finding.message


def test_another_shape_is_its_ranks_fault_whoever_is_aborted(start):
    job = start(lambda rank: all_reduce(1000 + 1000 * (rank == 1)))
    wait_until(lambda: len(commlens_events(job)) == 6)
    wait_until(lambda: any(process.exitcode == -signal.SIGABRT for process in job.processes))
    job.kill(sent=signal.SIGTERM)
    [finding] = job.findings()
    assert (finding.kind, finding.field, finding.ranks) == ("mismatch", "shape", (1,))
    assert [side.value for side in finding.sides] == ["[2000]", "[1000]"]


def commlens_events(job):
    with contextlib.suppress(commlens.InputError):
        return commlens.load(job.directory).events
    return []


@pytest.mark.parametrize(
    ("field", "values"), [("dtype", ["int32", "float32"]), ("reduce_op", ["max", "sum"])]
)
def test_a_job_that_ends_well_with_wrong_values(start, field, values):
    def program(rank):
        options = {"dtype": torch.int32} if field == "dtype" else {"op": dist.ReduceOp.MAX}
        for step in range(4):
            all_reduce(**(options if rank == 1 and step else {}))

    job = start(program)
    job.results()
    [finding] = job.findings()
    assert (finding.field, finding.ranks, finding.waiting, finding.seq) == (field, (1,), (), 3)
    assert [side.value for side in finding.sides] == values
    assert "3 ops differ so" in finding.message


def test_a_tie_shows_both_sides(start):
    job = start(lambda rank: all_reduce(op=[dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank]), size=2)
    job.results()
    [finding] = job.findings()
    assert (finding.ranks, finding.suspects) == ((), (0, 1))
    assert "rank 0 has sum" in finding.message and "rank 1 has max" in finding.message


def test_another_root(start):
    job = start(lambda rank: dist.broadcast(torch.ones(4), src=2 if rank == 1 else 0))
    finding = job.finding(lambda found: found.ranks == (1,) and found.field)
    assert [(finding.field, side.value) for side in finding.sides] == [
        ("root", "rank 2"),
        ("root", "rank 0"),
    ]


def test_splits_that_the_peers_dont_expect(start):
    def program(rank):
        sent = [1, 2, 1] if rank == 1 else [2, 2, 2]
        dist.all_to_all_single(torch.ones(6), torch.ones(sum(sent)), [2, 2, 2], sent)

    job = start(program)
    wait_until(lambda: len(commlens_events(job)) == 6)
    [finding] = job.findings()
    assert (finding.field, finding.ranks) == ("splits", (1,))
    assert "rank 1 has 4 bytes for rank 0" in finding.message


@pytest.mark.parametrize(
    ("then", "kind"), [("work", "missing"), ("barrier", "deadlock"), ("all_reduce", "deadlock")]
)
def test_a_missing_send_is_the_senders_fault(start, then, kind):
    def program(rank):
        for step in range(3):
            if rank == 0:
                dist.recv(torch.ones(4), src=1)
            elif rank == 1 and step < 2:
                dist.send(torch.ones(4), dst=0)
            if then == "all_reduce":
                all_reduce()
        dist.barrier() if then == "barrier" else time.sleep(FOR_EVER_S)

    finding = start(program).finding(lambda found: found.waited_s > 1)
    assert (finding.kind, finding.ranks) == (kind, (1,))
    assert finding.waiting == ((0,) if then == "work" else (0, 2))


def test_a_send_that_is_never_received(start):
    def program(rank):
        work = rank == 1 and dist.isend(torch.ones(4), dst=0)
        dist.barrier()
        os._exit(0 if rank != 1 or work else 1)

    job = start(program)
    for process in job.processes:
        process.join()
    [finding] = job.findings()
    assert (finding.kind, finding.ranks, finding.op) == ("unmatched", (0, 1), "send")


@pytest.mark.smoke
@pytest.mark.parametrize("others", ["in an op", "at work"])
def test_a_killed_rank_alone_is_at_fault(start, others):
    def program(rank):
        if rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        all_reduce() if others == "in an op" else time.sleep(FOR_EVER_S)

    job = start(program)
    job.processes[1].join()
    time.sleep(0.1)  # as long as torchrun takes
    job.kill(sent=signal.SIGTERM)
    [finding] = job.findings(stuck_after_s=10)
    assert (finding.kind, finding.ranks, finding.state) == ("dead", (1,), "killed")
    assert finding.ended_after == (0, 2)


def test_a_rank_that_raised(start):
    job = start(lambda rank: os._exit(3) if rank == 1 else all_reduce())
    for process in job.processes:
        process.join()
    [finding] = job.findings()
    assert (finding.kind, finding.ranks, finding.waiting) == ("dead", (1,), (0, 2))
    assert "Rank 1 exited with status 3" in finding.message and finding.faulty_hosts == ()


def test_a_rank_whose_saver_waits_while_its_main_thread_works_is_in_no_cycle(start):
    def program(rank):
        group = dist.new_group()
        if rank == 0:
            threading.Thread(target=all_reduce, kwargs={"group": group}, name="saver").start()
            time.sleep(FOR_EVER_S)
        all_reduce()

    job = start(program, size=2)
    found = wait_until(lambda: len(findings := job.findings()) == 2 and findings)
    assert {(f.kind, f.suspected, f.ranks, f.waiting, f.held_up) for f in found} == {
        ("missing", True, (0,), (1,), (1,)),
        ("missing", True, (1,), (0,), ()),
    }


def test_a_deadlock_is_sure_though_another_thread_waits_too(start):
    def program(rank):
        saving, first, second = (dist.new_group(ranks) for ranks in ([0, 2], [0, 1], [0, 1]))
        if rank == 0:
            threading.Thread(target=all_reduce, kwargs={"group": saving}, name="saver").start()
            time.sleep(0.1)
        time.sleep(FOR_EVER_S) if rank == 2 else all_reduce(group=[first, second][rank])

    job = start(program)
    found = wait_until(lambda: [each for each in job.findings() if each.kind == "deadlock"])
    assert [(each.suspected, each.held_up) for each in found] == [(False, (0, 1))]


def test_a_suspension_is_not_part_of_a_wait(start):
    job = start(lambda rank: time.sleep(FOR_EVER_S) if rank == 1 else all_reduce())
    before_s = job.finding(both_wait).waited_s
    began_s = time.monotonic()
    for number, pause_s in ((signal.SIGSTOP, 2), (signal.SIGCONT, 0.5)):
        for process in job.processes:
            os.kill(process.pid, number)
        time.sleep(pause_s)
    after_s = job.finding(both_wait).waited_s
    assert before_s < after_s < before_s + time.monotonic() - began_s - 1


def test_a_rank_that_left_no_file(start, tmp_path):
    job = start(lambda rank: time.sleep(FOR_EVER_S) if rank == 1 else all_reduce(), warm_up=False)
    assert job.finding(both_wait).state == "running"
    next(tmp_path.glob("rank-1.*")).unlink()
    [finding] = job.findings()
    assert (finding.kind, finding.ranks, finding.state) == ("missing", (1,), "no_record")


def test_a_lost_file_or_a_paused_record_takes_no_blame_from_the_missing_rank(start, tmp_path):
    def program(rank):
        if rank == 3:
            commlens.disable()
        time.sleep(FOR_EVER_S) if rank == 1 else all_reduce()

    job = start(program, size=4)
    job.finding(lambda found: both_wait(found) and found.ranks == (1,))
    next(tmp_path.glob("rank-2.*")).unlink()
    job.finding(lambda found: found.waiting == (0,))  # rank 2 may have been the first to wait
    assert [(found.ranks, found.waiting) for found in job.findings()] == [((1,), (0,))]


def test_a_rank_that_comes_after_the_timeout(start, tmp_path):
    def program(rank):
        group = with_timeout(1)
        if rank == 1:
            wait_until(lambda: "failed" in commlens.load(tmp_path).events["status"])
            time.sleep(0.2)
        all_reduce(group=group)

    job = start(program)
    for process in job.processes:
        process.join()
    [finding] = job.findings()
    assert (finding.kind, finding.ranks, finding.suspected) == ("missing", (1,), False)
    assert "only after it had failed" in finding.message


def test_a_stopped_rank(start):
    job = start(lambda rank: time.sleep(FOR_EVER_S) if rank == 1 else all_reduce())
    job.finding(both_wait)
    os.kill(job.processes[1].pid, signal.SIGSTOP)
    assert job.finding(lambda found: found.state == "stopped").ranks == (1,)


def test_an_op_that_the_backend_refuses(start):
    def program(rank):
        if rank == 1:
            dist.all_gather([torch.ones(4)] * 3, torch.ones(5))
        all_reduce()

    job = start(program)
    for process in job.processes:
        process.join()
    [finding] = job.findings()
    assert (finding.kind, finding.ranks, finding.op) == ("failed", (1,), "all_gather")
    assert finding.waiting == (0, 2)


@pytest.mark.smoke
def test_two_groups_entered_in_opposite_orders(start):
    def program(rank):
        groups = [dist.new_group(group_desc=name) for name in "ab"]
        for group in groups[:: -1 if rank == 1 else 1]:
            all_reduce(group=group)

    finding = start(program).finding(lambda found: found.ranks == (1,) and found.cycle)
    assert (finding.kind, finding.waiting, finding.suspected) == ("deadlock", (0, 2), False)
    assert finding.cycle in [(1, 0), (1, 2)]
    assert {(wait.group, wait.ranks) for wait in finding.waits} == {("a", (0, 2)), ("b", (1,))}


def test_a_recv_against_an_all_reduce(start):
    job = start(lambda rank: dist.recv(torch.ones(4), src=0) if rank == 1 else all_reduce())
    finding = job.finding(lambda found: found.cycle and found.waiting)
    assert (finding.kind, finding.ranks, finding.waiting) == ("deadlock", (0, 1), (2,))
    assert finding.cycle == (0, 1)


@pytest.mark.parametrize("waits", ["ddp", "polling", "any source"])
def test_waits_that_cant_be_seen_directly(start, waits):
    def program(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        if rank == 1:
            time.sleep(FOR_EVER_S)
        if waits == "ddp":
            model(torch.ones(4)).sum().backward()
        elif waits == "polling":
            wait_until(all_reduce(async_op=True).is_completed, FOR_EVER_S)
        dist.recv(torch.ones(4)) if rank == 0 else dist.barrier()

    finding = start(program).finding(lambda found: both_wait(found) and found.waited_s > 1)
    assert (finding.kind, finding.ranks) == ("missing", (1,))


@pytest.mark.smoke
def test_a_healthy_job_has_no_finding_whenever_it_is_read(start, tmp_path):
    def program(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        ahead = dist.irecv(torch.ones(4), src=1) if rank == 0 else None
        going_on = torch.ones(1)
        while going_on:
            if rank == 0:
                going_on.fill_(not (tmp_path / "stop").exists())
                dist.broadcast(going_on, src=0)
            else:
                dist.broadcast(going_on, src=0)
            dist.all_to_all_single(torch.ones(3 * rank), torch.ones(3), [rank] * 3, [0, 1, 2])
            dist.all_reduce(torch.eye(3)[:, : rank + 1].matmul(torch.ones(rank + 1, 2)).to_sparse())
            dist.all_gather_object([None] * 3, "x" * rank)
            dist.all_reduce(torch.ones([6] if rank else [2, 3]))
            with model.join():
                for _ in range(1 + rank):
                    model(torch.ones(4)).sum().backward()
            time.sleep(0.02)
        if rank == 1:
            dist.send(torch.ones(4), dst=0)
        if ahead:
            ahead.wait()

    job = start(program)
    wait_until(lambda: len(commlens_events(job)) > 100)
    until_s = time.monotonic() + 4  # the irecv gets older than what counts as stuck
    while time.monotonic() < until_s:
        assert job.findings(stuck_after_s=3) == ()
    (tmp_path / "stop").touch()
    job.results()
    assert cli.commlens_cli("check", tmp_path).stdout.startswith("No hang, mismatch or dead rank")


def test_a_long_checkpoint_is_only_suspected_and_then_gone(start, tmp_path):
    def program(rank):
        if rank == 0:
            wait_until((tmp_path / "written").exists)
        dist.barrier()

    job = start(program)
    finding = job.finding(lambda found: found.waiting == (1, 2) and found.seq == 2)
    assert (finding.kind, finding.ranks, finding.suspected) == ("missing", (0,), True)
    (tmp_path / "written").touch()
    job.results()
    assert job.findings() == ()


def test_a_reader_on_another_host_tells_running_stopped_and_killed_apart(start, tmp_path):
    (tmp_path / "boot_id").write_text("another host")
    mount = f"mount --bind {tmp_path}/boot_id /proc/sys/kernel/random/boot_id"
    elsewhere = ["unshare", "-r", "--mount", "sh", "-c", f'{mount} && exec "$@"', "-"]
    if cli.run(*elsewhere, "true", status=None).returncode:
        pytest.skip("no mount namespace can be made here")

    def check_from_elsewhere(directory):
        command = [sys.executable, "-m", "commlens", "check", "--json", "--stuck-after", STUCK_S]
        result = json.loads(cli.run(*elsewhere, *command, directory, status=None).stdout)
        return sorted((f["kind"], f["ranks"]) for f in result["findings"]), result["states"]

    def program(rank):
        pair = dist.new_group([0, 1])
        all_reduce(group=pair) if rank == 0 else time.sleep(FOR_EVER_S)

    job = start(program, COMMLENS_MIRROR=1)
    wait_until(lambda: len(list(tmp_path.glob("rank-*"))) == 3 and job.findings())
    hang = [("missing", [1])], {"running": [0, 1, 2]}
    wait_until(lambda: check_from_elsewhere(tmp_path) == hang)

    job.kill([2])
    os.kill(job.processes[1].pid, signal.SIGSTOP)
    after = [("dead", [2]), ("missing", [1])], {"running": [0], "stopped": [1], "killed": [2]}
    wait_until(lambda: check_from_elsewhere(tmp_path) == after)
