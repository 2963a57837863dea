"""The record of a real job: its file, its bounds, and what it survives."""

import multiprocessing
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import commlens
from commlens.readers.records.file import open_record
from commlens.record.layout import State
from support import cli
from support.ranks import join_world, start_job, wait_until


def all_reduces(count):
    tensor = torch.zeros(1)
    for _ in range(count):
        dist.all_reduce(tensor)


def headers(directory):
    found = [open_record(path).header for path in directory.glob("rank-*")]
    return sorted(found, key=lambda header: header.rank)


@pytest.mark.smoke
def test_a_stuck_job_can_be_read_while_it_hangs_and_after_sigkill(hook_built, tmp_path):
    def job(rank):
        all_reduces(3)
        time.sleep(600) if rank else dist.barrier()

    def ops():
        return commlens.load(tmp_path).events.select("rank", "op", "status").rows()

    expected = [(0, "all_reduce", "ok")] * 3 + [(0, "barrier", "pending")]
    expected += [(1, "all_reduce", "ok")] * 3
    with start_job(job, 2, {"COMMLENS_DIR": tmp_path}) as (processes, _):
        wait_until(lambda: len(headers(tmp_path)) == 2 and ops() == expected)
        beat_ns = headers(tmp_path)[0].heartbeat_ns
        wait_until(lambda: headers(tmp_path)[0].heartbeat_ns > beat_ns)
        for process in processes:
            process.kill()
            process.join()
        assert [header.pid for header in headers(tmp_path)] == [p.pid for p in processes]

    assert ops() == expected
    assert [header.state for header in headers(tmp_path)] == [State.RUNNING] * 2
    assert "Ranks 0-1 had not exited: killed" in commlens.load(tmp_path).report().warnings


def test_the_header_names_the_process_and_its_exit(hook_built, tmp_path):
    before_ns = time.time_ns()
    source = """
        import commlens, os, sys, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        os.chdir("/")
        dist.barrier()
        sys.exit(3)
    """
    cli.python(source, env={"COMMLENS_DIR": "a/b"}, cwd=tmp_path, status=3)
    [header] = headers(tmp_path / "a/b")
    assert (header.state, header.exit_code, header.host) == (State.EXITED, 3, os.uname().nodename)
    assert header.boot_id == Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    assert before_ns - 10**8 < header.started_unix_ns < header.created_unix_ns < time.time_ns()


def test_a_pending_op_outlives_the_wrap(run_job, tmp_path):
    def job(rank):
        alone, _ = dist.new_subgroups(1)
        if rank == 0:
            work = dist.irecv(torch.ones(9), 1)
            for _ in range(3000):
                dist.all_reduce(torch.ones(1), group=alone)
        dist.barrier()
        work.wait() if rank == 0 else dist.send(torch.ones(9), 0)
        return commlens.events()

    events = run_job(
        job, 2, {"COMMLENS_DIR": tmp_path, "COMMLENS_BUFFER_MB": 1 / 8, "COMMLENS_SAMPLER": 0}
    )[0]
    assert (events[0].op, events[0].input_shapes, events[0].status) == ("recv", [[9]], "ok")
    assert commlens.load(tmp_path).report().dropped == 3002 - len(events) > 0
    size_bytes = next(tmp_path.glob("rank-0.*")).stat().st_size
    assert size_bytes <= 2**17
    assert size_bytes / len(events) <= 64


def test_memory_is_flat_with_a_new_shape_each_time(run_job):
    def job(rank):
        def resident_mib(first):
            for index in range(first, first + 30_000):
                dist.all_reduce(torch.empty(0, index))
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            return pages * resource.getpagesize() / 2**20

        warm, later = resident_mib(0), [resident_mib(30_000), resident_mib(60_000)]
        return later[-1] - warm, commlens.events()[-1].input_shapes

    [(growth_mib, last)] = run_job(job, 1, {"COMMLENS_BUFFER_MB": 1, "TORCH_FR_BUFFER_SIZE": 0})
    assert last == [[0, 89_999]]
    assert growth_mib < 1  # 60,000 shapes would take 10


def test_forks_and_data_loader_workers_leave_the_record_alone(run_job, tmp_path):
    def child():
        assert commlens.events() == []
        commlens.step()

    def job(rank):
        work = dist.irecv(torch.ones(1), 1) if rank == 0 else None
        all_reduces(1)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, multiprocessing_context="fork"
        )
        for batch in loader:
            dist.all_reduce(batch)
        state = headers(tmp_path)[rank].state
        work.wait() if rank == 0 else dist.send(torch.ones(1), 0)
        return process.exitcode, state

    assert run_job(job, 2, {"COMMLENS_DIR": tmp_path}) == [(0, State.RUNNING)] * 2
    report = commlens.load(tmp_path).report()
    assert (report.events, report.warnings) == (12, ())
    assert [header.steps for header in headers(tmp_path)] == [0, 0]
    assert len(list(tmp_path.iterdir())) == 2


def test_a_forked_child_with_a_world_of_its_own_gets_its_own_record(run_job, tmp_path):
    def child():
        join_world(0, 1, tmp_path / "store")
        dist.barrier()

    def job(rank):
        all_reduces(2)
        dist.destroy_process_group()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()

    run_job(job, 1, {"COMMLENS_DIR": tmp_path / "records"})
    ops = [commlens.load(tmp_path / "records", attempt=n).events["op"].to_list() for n in (1, 2)]
    assert ops == [["all_reduce"] * 2, ["barrier"]]


@pytest.mark.parametrize(
    ("mount", "complaint", "files"),
    [
        ("size=16k", "No space left on device", 0),
        ("size=128k", "can't grow", 1),
        ("ro", "Read-only file system", 0),
    ],
)
def test_a_full_or_read_only_disk_costs_one_warning(hook_built, tmp_path, mount, complaint, files):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True, check=False).returncode:
        pytest.skip("mounting a small file system needs user namespaces")
    source = """if True:
        import commlens, os, torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for _ in range(3000):
            dist.all_reduce(torch.ones(1))
        print(commlens.events()[-1].seq, len(os.listdir(os.environ["COMMLENS_DIR"])))
    """
    script = f'mount -t tmpfs -o {mount} none "$COMMLENS_DIR" && exec "$@"'
    command = ["unshare", "-rm", "sh", "-c", script, "sh", sys.executable, "-c", source]
    done = cli.run(*command, env={"COMMLENS_DIR": tmp_path})
    assert done.stdout.split()[-2:] == ["3000", str(files)]
    [warning] = [line for line in done.stderr.splitlines() if "commlens" in line]
    assert complaint in warning and str(tmp_path) in warning
