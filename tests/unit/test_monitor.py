"""The monitor on simulated records, and the pairing of hosts."""

import itertools
import json
import re
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, generate_latest

import commlens
from commlens.analysis.pipeline import Pipeline
from commlens.monitor.directory import JobDirectory
from commlens.monitor.follower import Follower
from commlens.monitor.monitor import Monitor
from commlens.monitor.pace import SlowerSteps
from commlens.monitor.status import status_of
from commlens.readers.records.file import Newest, open_record, read_record
from commlens.readers.sources import read_tables
from commlens.record.events import events_of
from commlens.record.layout import HEADER, Pause, Sampling
from commlens.tables.bench import Pair
from commlens.views.live import look_json, screen_text
from commlens.views.metrics import Metrics
from commlens.workloads.pairing import MOST_ROUNDS, network_of, plan_rounds, round_robin
from support.native import on_this_host
from support.simulator import Job, Slow, simulate, write


def changes_in(lengths_s):
    steps, seen = SlowerSteps(), {}
    for step, length_s in enumerate(lengths_s):
        steps.add(step, length_s)
        if steps.slower:
            seen.setdefault(steps.slower, step)
    return seen, steps.slower


@pytest.mark.parametrize("seed", range(5))
def test_a_tenth_more_is_noticed_within_twenty_steps_and_forgotten_when_it_passes(seed):
    lengths_s = np.random.default_rng(seed).lognormal(0, 0.02, 400)
    lengths_s[100:200] *= 1.1
    lengths_s[::25] += 5  # checkpoints
    seen, last = changes_in(lengths_s)
    [(slower, noticed)] = seen.items()
    assert abs(slower.step - 100) <= 2 and noticed < 120 and last is None
    assert slower.after_s / slower.before_s == pytest.approx(1.1, abs=0.03)


def test_noisy_steps_raise_no_alarm():
    assert changes_in(np.random.default_rng(0).lognormal(0, 0.3, 3000)) == ({}, None)


@given(st.integers(0, 4000), st.integers(1, 1500))
def test_a_tail_has_the_newest_events_however_often_the_record_wrapped(
    writers, tmp_path_factory, count, wanted
):
    with writers.open(tmp_path_factory.mktemp("tail"), limit_bytes=2**16) as writer:
        writer.flood(0, count)
    file = open_record(writer.path)
    whole, tail = (events_of(read_record(file, each)) for each in (None, Newest(wanted, True)))
    assert min(wanted, len(whole)) <= len(tail) and whole[len(whole) - len(tail) :] == tail


@pytest.mark.parametrize(
    ("alive", "seen_ms", "place"),
    [(True, 130, (True, 0.03)), (True, 170, (False, 0.02)), (False, 130, (False, 0))],
)
def test_a_running_rank_is_shown_where_it_was_when_last_seen(
    writers, tmp_path, alive, seen_ms, place
):
    writer = writers.open(tmp_path, **on_this_host(alive=alive))
    for seq, launch_ms in enumerate((0, 100), 1):
        writer.run(seq=seq, launch_ns=launch_ms * 10**6, duration_ns=50 * 10**6)
    writer.leave(seen_ms * 10**6, unix_offset_ns=time.time_ns())
    [rank] = status_of(read_tables([tmp_path]), 10).ranks
    assert (rank.in_op, rank.age_s) == place


@pytest.mark.parametrize(("field", "value"), [("sampling", Sampling.ON), ("pause", Pause.NOW)])
def test_a_switch_is_seen_though_the_record_was_opened_before_it(writers, tmp_path, field, value):
    writer, directory = writers.open(tmp_path, **on_this_host(alive=True)), JobDirectory(tmp_path)
    directory.refresh()
    follower = Follower(directory, *directory.worlds)

    def seen():
        writer.beat()
        follower.refresh()
        return getattr(follower.read(Newest(10, tail_only=True)).processes[0], field)

    assert value not in (seen(), seen())
    np.memmap(writer.path, HEADER, "r+", shape=1)[field] = value.value
    assert seen() is value


def test_the_series_are_few_and_name_the_slow_host(writers, tmp_path):
    job = Job(dp=64, steps=40, slow=tuple(Slow(rank, 0.05) for rank in range(8, 16)))
    write(simulate(job), writers, tmp_path)
    metrics, registry = Metrics(), CollectorRegistry()
    registry.register(metrics)
    metrics.update(Monitor(tmp_path, 10, share=1).look(thorough=True))
    value = registry.get_sample_value
    assert value("commlens_host_slowdown_cost_seconds", {"host": "host-1"}) == pytest.approx(
        0.05, rel=0.1
    )
    assert (value("commlens_step"), value("commlens_ranks", {"state": "exited"})) == (39, 64)
    assert generate_latest(registry).count(b"commlens_rank_waiting_ratio{") == 16


def test_top_and_the_metrics_have_a_budget_that_adds_up(writers, tmp_path):
    write(simulated := simulate(Job(pp=4, dp=2, microbatches=4, steps=30)), writers, tmp_path)
    look, metrics = Monitor(tmp_path, 10, share=1).look(thorough=True), Metrics()
    metrics.update(look)
    [family] = (each for each in metrics.collect() if each.name == "commlens_step_budget_seconds")
    parts = {(each.labels["part"], each.labels["group"]): each.value for each in family.samples}
    assert sum(parts.values()) == pytest.approx(simulated.step_s, rel=0.02)
    assert parts["bubble", ""] == pytest.approx(simulated.step_s * 3 / 7, rel=0.1)
    assert {group for part, group in parts if part == "communication"} == {"pp", "dp"}
    assert re.search(r"\nPer step: compute [\d.]+ ms, bubble [\d.]+ ms", screen_text(look, 200, 40))
    budget = json.loads(look_json(look))["budget"]
    assert sum(each["time_s"] for each in budget) == pytest.approx(sum(parts.values()))


@pytest.mark.parametrize(("other_pair", "hosts"), [(None, []), ([0, 2], ["c"])])
def test_ops_that_do_not_end_between_hosts_are_one_fault_of_the_network(
    writers, tmp_path, other_pair, hosts
):
    groups = dict.fromkeys(range(4), ("default", None))
    if other_pair:
        groups = {0: ("x", [0, 2]), 2: ("x", [0, 2]), 1: ("y", [1, 3]), 3: ("y", [1, 3])}
    for rank, host in enumerate("abcc"):
        writer = writers.open(
            tmp_path, rank=rank, world_size=4, host=host, **on_this_host(alive=True)
        )
        writer.begin(group=groups[rank][0], members=groups[rank][1], seq=1)
    check = commlens.load(tmp_path).check(1)
    [finding] = check.findings
    assert (finding.kind, finding.field, check.hosts_at_fault) == ("stalled", "network", hosts)


def test_a_job_that_has_long_stood_still_is_diagnosed_once_for_each_look(
    writers, tmp_path, monkeypatch
):
    for rank in range(2):
        writer = writers.open(tmp_path, rank=rank, world_size=2, **on_this_host(alive=True))
        writer.run(seq=1)
        if rank == 0:
            writer.begin(seq=2, launch_ns=10**6)
    limits_s, check = [], Pipeline.check

    def counted(analysis, limit_s, **options):
        limits_s.append(limit_s)
        return check(analysis, limit_s, **options)

    monkeypatch.setattr(Pipeline, "check", counted)
    look = Monitor(tmp_path, 10, share=1).look(thorough=True)
    assert (look.hang.kind, look.hang.ranks, limits_s) == ("missing", (1,), [10])
    assert [each.in_op for each in look.status.ranks] == [True, False]


@given(st.integers(1, 40))
def test_every_pair_meets_once_in_about_as_many_rounds_as_there_are_members(size):
    rounds = list(round_robin(size))
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(size), 2))
    assert len(rounds) <= size
    assert all(len({*itertools.chain(*pairs)}) == 2 * len(pairs) for pairs in rounds)


@pytest.mark.parametrize(
    ("count", "is_slow", "slow_hosts", "slow_links"),
    [
        (200, lambda hosts: "h7" in hosts, ("h7",), ()),
        (5, lambda hosts: hosts == ("h1", "h3"), (), (("h1", "h3"),)),
        (3, lambda hosts: "h0" in hosts, ("h0",), ()),
        (4, lambda hosts: False, (), ()),
    ],
)
def test_a_slow_host_is_told_from_a_slow_link(count, is_slow, slow_hosts, slow_links):
    hosts = [f"h{rank // 2}" for rank in range(2 * count)]
    rounds, pairs = list(plan_rounds(hosts)), []
    for ranks in itertools.chain(*rounds):
        ends = hosts[ranks[0]], hosts[ranks[1]]
        slow = is_slow(ends) and ends[0] != ends[1]
        pairs.append(Pair(ranks, 1, 1 if slow else 10, slow, ends))
    network = network_of(pairs)
    assert (network.slow_hosts, network.slow_links) == (slow_hosts, slow_links)
    assert len(rounds) <= MOST_ROUNDS + 1 and network.usual_bytes_per_s == 20
