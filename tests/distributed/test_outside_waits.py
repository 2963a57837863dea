"""`check` follows a stuck rank's wait to a child, a loader's worker, a file lock or a store."""

import contextlib
import datetime
import json
import os
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import commlens
from commlens.analysis.hangs.job import Job
from commlens.analysis.hangs.stacks import advice_on_outside_wait
from commlens.analysis.pipeline import Pipeline
from commlens.readers.sources import read_tables
from support import cli
from support.hung_jobs import FOR_EVER_S, STUCK_S, started
from support.ranks import free_ports, wait_until
from support.waiting_jobs import (
    FORK,
    WAITS,
    assert_the_fork_is_explained,
    check_when,
    fork_with_a_lock_held,
    hold_locks,
    is_true,
    kill_with_descendants,
    text_of,
    wait_of,
)

RANKS = {name: rank for rank, name in enumerate(WAITS, 1)}


@contextlib.contextmanager
def hanging(directory, program, size=2, **options):
    with started(directory, program, size, **options) as job:
        try:
            yield job
        finally:
            kill_with_descendants(job)


@pytest.fixture(scope="module")
def every_wait(hook_built, tmp_path_factory):
    """One job with a rank for each way of waiting, checked while it ran and after a kill."""
    directory = tmp_path_factory.mktemp("waits")

    def program(rank):
        with contextlib.ExitStack() as files:
            if rank == 0:
                hold_locks(directory, files)
            else:
                list(WAITS.values())[rank - 1].program(directory)
            dist.barrier()

    def has_settled(check):
        waits = {name: wait_of(check, rank) for name, rank in RANKS.items()}
        processes = (each for wait in waits.values() if wait for each in wait.processes)
        return all(is_true(waits[name], WAITS[name]) for name in WAITS) and all(
            each.for_s for each in processes
        )

    with hanging(directory, program, len(WAITS) + 1) as job:
        wait_until((directory / ".went-on").exists)
        live = check_when(directory, has_settled)
        ranks = [psutil.Process(each.pid) for each in job.processes]
        children = [{child.pid for child in rank.children(recursive=True)} for rank in ranks]
        pids = [{ranks[0].pid, *own} for own in children]
    tables = read_tables([directory], None)
    return (
        live,
        commlens.load(directory).check(STUCK_S),
        Job(tables, Pipeline(tables).diagnosed()),
        pids,
    )


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_followed_live_and_after_a_kill(every_wait, name):
    (*checks, job, pids), rank, truth = every_wait, RANKS[name], WAITS[name]
    for check in checks:
        assert is_true(wait := wait_of(check, rank), truth), text_of(check)
        assert wait is None or {each.pid for each in wait.processes} <= pids[rank]
    advice = advice_on_outside_wait(job, [rank])
    assert truth.advice in " ".join(advice) if truth.kind else advice is None


def prepare_data(directory, *, fixed):
    def program(rank):
        if rank == 0:
            fork_with_a_lock_held(directory, fixed=fixed)
        dist.barrier()

    return program


@pytest.mark.smoke
def test_a_child_that_was_forked_with_a_lock_held_is_the_cause(hook_built, tmp_path):
    with hanging(tmp_path, prepare_data(tmp_path, fixed=False)) as job:
        assert_the_fork_is_explained(tmp_path, job)
    printed = cli.commlens_cli("check", tmp_path, "--stuck-after", STUCK_S, "--json", status=1)
    [wait] = json.loads(printed.stdout)["findings"][0]["stacks"][0]["outside_waits"]
    [child] = wait["processes"]
    assert (wait["kind"], wait["certain"], child["blocked_on"]) == ("child", True, "thread_lock")
    assert child["frames"][0].endswith(" tokenize")
    assert f"{child['outline'][0]}\n" in commlens.load(tmp_path).page()[1]


def test_its_healthy_twin_has_no_finding(record, tmp_path):
    assert commlens.load(record(prepare_data(tmp_path, fixed=True))).check(STUCK_S).findings == ()


def test_a_child_that_is_looked_at_has_no_thread_of_ours_and_is_never_woken(run_job, tmp_path):
    def job(rank):
        ours, theirs = FORK.Pipe()
        child = FORK.Process(target=theirs.recv)
        child.start()

        def seen_for_s():
            notes = read_tables([tmp_path], None).samples(0).waits
            return (
                max(
                    (n.seen_ns - n.since_ns for n in notes if n.pid == child.pid and n.stack),
                    default=0,
                )
                / 1e9
            )

        def costs():
            process = psutil.Process(child.pid)
            return process.num_threads(), process.num_ctx_switches()

        wait_until(lambda: time.sleep(0.6) or seen_for_s())
        before, before_s = costs(), seen_for_s()
        wait_until(lambda: time.sleep(0.6) or seen_for_s() > before_s)
        after = costs()
        ours.send(None)
        child.join()
        return before, after, child.exitcode

    [(before, after, status)] = run_job(job, 1, {"COMMLENS_DIR": tmp_path})
    assert (after, before[0], status) == (before, 1, 0)


def test_a_wait_in_the_jobs_store_is_known_by_its_port_once_calls_are_not_watched(
    hook_built, tmp_path
):
    [port] = free_ports(1)

    def program(rank):
        timeout = datetime.timedelta(seconds=FOR_EVER_S)
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timeout, 2, rank)
        store = dist.group.WORLD.get_group_store()
        for step in range(15):
            if rank == 0 and step < 12:
                store.set(str(step), "")
            if rank == 1:
                store.get(str(step))
            dist.all_reduce(torch.ones(1))

    with hanging(tmp_path, program, join=False) as job:
        job.finding(lambda found: found.may_wait_unseen == (1,))
        check = check_when(tmp_path, lambda check: wait_of(check, 1))
    assert (wait_of(check, 1).kind, wait_of(check, 1).target) == ("store", None)
    assert check.findings[0].cause.startswith("Rank 1 waits in a store.")


def test_a_background_thread_that_goes_on_launching_ops_hides_no_wait(hook_built, tmp_path):
    def program(rank):
        def beat(group):
            while True:
                dist.all_reduce(torch.ones(1), group=group)
                time.sleep(0.05)

        threading.Thread(target=beat, args=(dist.new_group(),), daemon=True).start()
        if rank == 0:
            os.system(f"exec sleep {FOR_EVER_S}")
        dist.barrier()

    def names():
        return [note.name for note in read_tables([tmp_path], None).samples(0).waits]

    with hanging(tmp_path, program):
        wait_until(lambda: "sleep" in names())
        check = check_when(tmp_path, lambda check: wait_of(check, 0))
    assert [each.name for each in wait_of(check, 0).processes] == ["sleep"]
