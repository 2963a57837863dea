"""`--scheduler`, with a real Dask scheduler and two worker processes on loopback."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import commlens
from commlens.readers.records import reader
from support.cli import commlens_cli
from support.native import on_this_host
from support.results import differences
from support.simulator import Job, Slow, simulate, write

distributed = pytest.importorskip("distributed", reason="the extra `dask` is not installed")

WINDOW = 1000


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A client, and the workers by name. They are in another directory than their callers."""
    home = tmp_path_factory.mktemp("cluster")
    common = ["--host", "127.0.0.1", "--scheduler-file", home / "scheduler.json"]
    common += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]

    def start(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, *common]
        process = stack.enter_context(
            subprocess.Popen(command, cwd=home, stderr=subprocess.DEVNULL)
        )
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        start("scheduler", "--port", "0")
        options = ["--nthreads", "1", "--no-nanny", "--local-directory", home]
        workers = {name: start("worker", "--name", name, *options) for name in "ab"}
        with distributed.Client(scheduler_file=home / "scheduler.json", timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            yield client, workers


@pytest.fixture(scope="module")
def records(writers, tmp_path_factory):
    directory = tmp_path_factory.mktemp("records")
    job = Job(
        pp=2,
        dp=2,
        tp=2,
        experts=True,
        steps=300,
        slow=(Slow(3, 0.08),),
        marks_steps=False,
        max_offset_s=9,
        ranks_per_host=4,
    )
    write(simulate(job), writers, directory)
    local = commlens.load(directory, window=WINDOW).report("site").to_dict()
    assert local["windows"] > 20 and local["stragglers"][0]["rank"] == 3
    return directory, local


def report_on(client, directory):
    options = ["--json", "--by=site", f"--window={WINDOW}", "--scheduler", client.scheduler.address]
    return json.loads(commlens_cli("report", *options, directory.name, cwd=directory.parent).stdout)


def tasks_done(client):
    return client.run(lambda dask_worker: (dask_worker.name, dask_worker.state.executed_count))


def test_the_cluster_gives_the_local_result(cluster, records):
    (client, _), (directory, local) = cluster, records
    assert differences(local, report_on(client, directory), lambda _: 1e-12) == []
    counts = [count for _, count in tasks_done(client).values()]
    assert min(counts) > 0 and sum(counts) > local["windows"]


def test_it_does_for_a_running_job_whose_copies_it_cannot_see(
    cluster, writers, tmp_path, monkeypatch
):
    (client, _), records = cluster, tmp_path / "records"
    for rank in range(2):
        writer = writers.open(records, rank=rank, world_size=2, **on_this_host(alive=True))
        writer.flood(0, 5 * WINDOW)
        writer.close(exit_code=None)
    local = commlens.load(records, window=WINDOW).report().to_dict()

    monkeypatch.setattr(reader, "_MOST_LIVE_EVENTS", WINDOW)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", "/proc/self/cwd")  # which is elsewhere for a worker
    before = sum(count for _, count in tasks_done(client).values())
    run = commlens.load(records, window=WINDOW, scheduler=client.scheduler.address, lazy=True)
    assert len(list(tmp_path.glob("commlens-*/*"))) == 2
    assert differences(local, run.report().to_dict(), lambda _: 1e-12) == []
    assert sum(count for _, count in tasks_done(client).values()) - before > local["windows"] > 5


def test_it_does_when_a_worker_is_killed_midway(cluster, records):
    (client, workers), (directory, local) = cluster, records
    before = dict(tasks_done(client).values())
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(report_on, client, directory)
        while not result.done() and dict(tasks_done(client).values())["a"] < before["a"] + 7:
            time.sleep(0.01)
        workers["a"].kill()
        assert not result.done()
        assert differences(local, result.result(), lambda _: 1e-12) == []


def test_an_address_that_is_none_gets_a_message(records):
    result = commlens_cli("report", "--scheduler", "nowhere://", records[0], status=2)
    assert result.stderr.startswith("commlens: the scheduler nowhere:// can't be reached")
