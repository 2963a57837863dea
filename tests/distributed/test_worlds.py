"""A job of several worlds, on real Gloo ranks."""

import json
import time

import numpy as np
import pytest

import commlens
from commlens.monitor.monitor import Monitor
from commlens.views.diagnosis import check_text
from commlens.views.terminal import report_text
from support.cli import commlens_cli
from support.hung_jobs import STUCK_S, Job
from support.ranks import wait_until
from support.worlds import ROLLOUTS, SYNCERS, TRAINERS, driven

pytestmark = pytest.mark.timed


@pytest.fixture(scope="module")
def finished(hook_built, tmp_path_factory):
    """One batch in four has a long answer. It also gives the driver's times."""
    with driven(directory := tmp_path_factory.mktemp("worlds")) as driver:
        times_s = [driver.iterate(40 if each % 4 == 3 else 8) for each in range(9)]
        driver.finish()
    return directory, np.mean(times_s[1:], axis=0)


@pytest.fixture
def driver(hook_built, tmp_path):
    with driven(tmp_path) as driver:
        driver.iterate()
        yield driver


@pytest.fixture
def job(driver, tmp_path):
    return Job(tmp_path, driver.processes, None)


def test_an_iteration_is_split_into_turns_as_its_driver_timed_them(finished):
    directory, times_s = finished
    report = commlens.load(directory).report()
    worlds, text = {each.name: each for each in report.worlds}, report_text(report)
    assert {name: each.size for name, each in worlds.items()} == {
        "trainer": 2,
        "rollout": 2,
        "weight_sync": 3,
    }
    turns_s = [worlds[name].turn_s for name in ("rollout", "trainer", "weight_sync")]
    assert turns_s == pytest.approx(times_s, rel=0.1), text
    assert (report.iterations, worlds["rollout"].long_turns) == (8, 2)
    assert "Long tail: 2 turns of rollout" in text and "attempt" not in text
    assert (report.slowdowns, report.findings, report.judged_steps > 12) == ((), (), True), text
    assert sum(each.time_s for each in report.budget) == pytest.approx(report.steps.mean_s)
    assert report.idle_s == pytest.approx(worlds["trainer"].idle_s / 2, rel=0.1)


def test_each_world_has_its_own_ranks_in_events_exports_and_reports(finished, tmp_path):
    directory, _ = finished
    events = commlens.load(directory).events
    assert dict(events.group_by("world").agg("rank").select("world", "rank").rows()).keys() == {
        "trainer",
        "rollout",
        "weight_sync",
    }
    synced = events.filter(world="weight_sync")
    assert sorted(synced["rank", "group", "root"].unique().rows()) == [
        (rank, "weight_sync", 0) for rank in range(3)
    ]
    report = json.loads(
        commlens_cli("report", directory, "--world", "weight_sync", "--json").stdout
    )
    assert [(row["op"], row["count"]) for row in report["ops"]] == [("broadcast", 36)]
    assert [each["name"] for each in report["processes"]] == [
        "trainer rank 0",
        "rollout rank 0",
        "rollout rank 1",
    ]
    commlens_cli("export", directory, "-o", tmp_path / "events.jsonl")
    assert commlens.load(tmp_path / "events.jsonl").events.equals(events)
    refusal = commlens_cli("report", directory, "--world", "critic", status=2).stderr
    assert "there is no world critic, only " in refusal and "weight_sync" in refusal
    assert "worlds take turns" in commlens.load(directory).page()[1]


def test_a_straggler_shows_through_the_idle_time(driver, tmp_path):
    for _ in range(6):
        driver.iterate(extra_s=0.04)
    live = Monitor(tmp_path, 10, share=1).look(thorough=True)
    driver.finish()
    [slowdown] = commlens.load(tmp_path).report().slowdowns
    assert (slowdown.ranks, slowdown.causes[0].function) == ((1,), "load")
    assert [each.ranks for each in live.status.verdict.slowdowns] == [(1,)]
    assert (live.worlds[0], live.world_size) == ("trainer", 4)


def test_a_wait_is_followed_into_the_world_that_lacks_a_process(driver, job, tmp_path):
    driver.send(SYNCERS[:2], "sync")
    driver.send(TRAINERS, "barrier")
    finding = job.finding(lambda found: found.waits_in_other_worlds and len(found.waiting) == 2)
    assert (finding.kind, finding.world, finding.ranks) == ("missing", "weight_sync", (2,))
    text = check_text(commlens.load(tmp_path).check(STUCK_S))
    assert f"At fault:    rollout rank 1, pid {driver.processes[3].pid}" in text
    assert "trainer rank 1 for " in text and " in barrier " in text

    monitor = Monitor(tmp_path, STUCK_S, share=1)
    wait_until(lambda: monitor.look().hang and monitor.is_overdue())
    assert monitor.look().hang.world == "weight_sync"


@pytest.mark.smoke
def test_a_hang_in_any_world_is_found(driver, job):
    driver.send(ROLLOUTS[:1], "generate", 1)
    finding = job.finding()
    assert (finding.world, finding.ranks, finding.waiting) == ("rollout", (1,), (0,))


def test_waiting_for_a_world_that_has_its_turn_is_no_hang(driver, job, tmp_path):
    driver.send(TRAINERS[:1], "sync")
    driver.send(TRAINERS, "barrier")
    driver.send(ROLLOUTS, "generate", 10_000)
    monitor, until_s = Monitor(tmp_path, 1, share=1), time.monotonic() + 3
    while time.monotonic() < until_s:
        assert job.findings(1) == monitor.look().findings == () and not monitor.is_overdue()
    assert commlens.load(tmp_path).events.filter(status="pending", op="barrier").height == 1


def test_worlds_that_wait_for_each_other_are_one_deadlock(driver, job):
    driver.send(ROLLOUTS[:1], "barrier")
    driver.send((TRAINERS[0], ROLLOUTS[1]), "reduce_weights")
    finding = job.finding(lambda found: found.kind == "deadlock")
    assert {finding.world, *(each.world for each in finding.waits_in_other_worlds)} == {
        "rollout",
        "weight_sync",
    }


def test_a_death_is_one_finding_however_many_worlds_it_is_in(driver, job):
    job.kill([ROLLOUTS[1]])
    finding = job.finding()
    assert (finding.kind, finding.world, finding.ranks) == ("dead", "rollout", (1,))
