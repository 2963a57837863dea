"""A job that is past its first two minutes, after which the heartbeat and the keeper slow down."""

import time

import torch
import torch.distributed as dist

import commlens
from commlens.analysis.hangs.check import STUCK_AFTER_S
from commlens.readers.records.file import open_record
from support.cli import innermost_line
from support.hung_jobs import FOR_EVER_S, started
from support.ranks import wait_until


def test_it_is_seen_alive_then_stuck_then_dead_and_loses_no_event(hook_built, tmp_path):
    records, stop = tmp_path / "records", tmp_path / "stop"

    def train(rank):
        for step in range(10**6):
            if rank == 1 and stop.exists():
                stop.write_text(str(step))
                time.sleep(FOR_EVER_S)
            time.sleep(0.1)
            dist.all_reduce(torch.ones(1))

    def periods_ms():
        headers = [open_record(path).header for path in records.glob("rank-*")]
        return {(each.beat_period_ns // 10**6, each.keep_period_ns // 10**6) for each in headers}

    def has_slowed_down():
        time.sleep(2)
        check = commlens.load(records).check()
        assert (check.findings, check.states) == ((), {"running": (0, 1, 2)})
        return periods_ms() == {(250, 1000)}

    with started(records, train, warm_up=False) as job:
        wait_until(lambda: len(list(records.glob("rank-*"))) == 3)
        wait_until(has_slowed_down, 300)
        assert all(has_slowed_down() for _ in range(3))

        stop.touch()
        [stuck] = wait_until(lambda: job.findings(STUCK_AFTER_S))
        assert (stuck.kind, stuck.ranks, stuck.state) == ("missing", (1,), "running")
        assert innermost_line(stuck.stacks[0]) == "time.sleep(FOR_EVER_S)"

        job.kill([1])
        dead = job.finding(lambda finding: finding.kind == "dead")
        assert (dead.ranks, dead.suspected) == ((1,), False)
    events = commlens.load(records).events.filter(rank=1, op="all_reduce", status="ok")
    assert len(events) == int(stop.read_text()) > 100
