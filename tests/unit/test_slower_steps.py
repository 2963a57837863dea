"""What the monitor says of a simulated job that changes while it is followed."""

import dataclasses
import re

import numpy as np
import pytest

from commlens.monitor.chore import Chore
from commlens.monitor.monitor import Monitor
from support.native import on_this_host
from support.simulator import Job, Slow, ranks_of, simulate_change

CHANGE, STEPS = 60, 90
SLOW = (Slow(1, 0.06),)


@pytest.fixture
def alarm_of(writers, tmp_path, monkeypatch):
    """Analyses come every seven steps from the first look, and the pace is never due by itself."""
    is_due = property(lambda chore: chore._share > 0.4)
    monkeypatch.setattr(Chore, "is_due", is_due)

    def alarm_of(job, first_look=7, absent=None, **changes):
        job = dataclasses.replace(job, steps=STEPS)
        truth = simulate_change(job, CHANGE, dataclasses.replace(job, **changes))
        ranks = [
            (rank, writers.open(tmp_path, **rank.identity | on_this_host(alive=True)))
            for rank in ranks_of(truth)
            if rank.rank != absent
        ]
        monitor, news = Monitor(tmp_path, 600, share=1), []
        for step in range(STEPS):
            for rank, writer in ranks:
                rank.write(writer, step)
                writer.beat()
            if step >= first_look and step % 7 == 0:
                news += monitor.look().news
        [alarm] = [each for each in news if each.kind == "slower_step"]
        assert abs(alarm.step - CHANGE) <= 1
        return alarm

    return alarm_of


def milliseconds(message):
    times = re.findall(r"([\d.]+) (ms|us|ns|s)\b", message)
    return [
        float(count) * {"s": 1e3, "ms": 1, "us": 1e-3, "ns": 1e-6}[unit] for count, unit in times
    ]


@pytest.mark.parametrize(
    ("job", "slow"),
    [
        (Job(dp=2), SLOW),
        (Job(dp=2, slow=(Slow(1, 0.015),)), SLOW),
        (Job(slow=(Slow(2, 0.015),)), (*SLOW, Slow(2, 0.015))),
    ],
    ids=["new", "worse", "beside an old one"],
)
def test_the_rank_that_has_slowed_is_named(alarm_of, job, slow):
    alarm = alarm_of(job, slow=slow)
    [slowdown] = alarm.slowdowns
    assert slowdown.ranks == (1,) and alarm.message.endswith(slowdown.message)


@pytest.mark.parametrize(
    "job", [Job(), Job(slow=(Slow(1, 0.02),)), Job(pp=4, dp=2)], ids=["even", "old", "pipeline"]
)
def test_more_work_on_all_ranks_is_blamed_on_none(alarm_of, job):
    alarm = alarm_of(job, compute_s=0.15)
    assert "All ranks compute for longer" in alarm.message and alarm.slowdowns == ()
    after_ms, before_ms = milliseconds(alarm.message)[-2:]
    assert after_ms - before_ms == pytest.approx(50, abs=3)


def test_a_slower_network_is_not_taken_for_work(alarm_of):
    job = Job(dp=1, tp=2, layers=8, ranks_per_host=1, slow_link=0, link_factor=5)
    alarm = alarm_of(job, link_factor=20)
    assert "transfer" in alarm.message and "all_reduce" in alarm.message
    assert "compute" not in alarm.message


def test_with_no_one_cause_the_parts_add_up_to_the_step(alarm_of):
    job = Job(dp=1, tp=2, layers=8, ranks_per_host=1, slow_link=0, link_factor=5)
    alarm = alarm_of(job, link_factor=9, compute_s=0.11, slow=(Slow(1, 0.015),))
    assert "No one cause" in alarm.message
    step_ms, *parts_ms = np.reshape(milliseconds(alarm.message), (4, 2))
    assert sum(parts_ms) == pytest.approx(step_ms, rel=0.02)


def test_a_slow_rank_without_a_record_is_not_taken_for_the_network(alarm_of):
    assert (
        "can't tell why: some ranks have no record" in alarm_of(Job(), absent=1, slow=SLOW).message
    )


def test_a_watcher_that_came_late_does_not_blame_an_old_slow_rank(alarm_of):
    alarm = alarm_of(Job(slow=SLOW), first_look=77, compute_s=0.15)
    assert "Too few steps before" in alarm.message and alarm.slowdowns == ()
