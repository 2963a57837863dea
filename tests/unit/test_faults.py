"""`check` on simulated jobs, whose faults are known."""

import random
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commlens
from commlens.record.layout import HEADER
from support import fault_simulator as simulator
from support.drawn_faults import ENDINGS, check, check_drawn, check_faulty

KINDS = {"hang": "missing", "kill": "dead", "raise": "dead", "stall": "stalled", "swap": "deadlock"}


def blamed(result):
    return {(rank, finding.kind) for finding in result.findings for rank in finding.ranks}


def expected(faults):
    return {(rank, KINDS.get(fault, "mismatch")) for rank, fault in faults.items()}


def scatter(faults, shape, seed):
    """One to a tensor-parallel group."""
    pp, dp, tp = shape
    chance = random.Random(seed)
    groups = chance.sample(range(pp * dp), min(len(faults), pp * dp))
    return {g * tp + chance.randrange(tp): fault for g, fault in zip(groups, faults, strict=False)}


SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(3, 4))
SEEDS = st.integers(0, 10**6)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("fault", simulator.FAULTS)
def test_one_fault_is_one_finding(writers, fault, ending):
    [finding] = check_faulty(writers, (2, 2, 4), {9: fault}, ending, seed=0).findings
    assert (finding.kind, finding.ranks) == (KINDS.get(fault, "mismatch"), (9,))
    assert finding.suspected == (ending == "running" and fault in ("hang", "stall"))
    if finding.kind == "mismatch":
        assert (finding.field, finding.seq) == ("site" if fault == "skip" else fault, 5)
    others = tuple(rank for rank in range(16) if rank != 9)
    assert finding.waiting == (() if fault in ("dtype", "reduce_op") else others)


@settings(max_examples=120)
@given(
    SHAPES,
    st.lists(st.sampled_from(simulator.FAULTS), min_size=2, max_size=4),
    st.sampled_from(ENDINGS),
    st.sampled_from([0, 100]),
    SEEDS,
)
def test_several_faults_at_once_give_the_exact_set(writers, shape, faults, ending, offset_s, seed):
    faults = scatter(faults, shape, seed)
    result = check_faulty(writers, shape, faults, ending, seed, max_offset_s=offset_s)
    assert blamed(result) == expected(faults)


@pytest.mark.parametrize("ending", ["running", "timed out"])
def test_every_fault_at_once_on_1024_ranks(writers, ending):
    shape = (4, 32, 8)
    faults = scatter(simulator.FAULTS, shape, seed=1)
    result = check_faulty(writers, shape, faults, ending, seed=1, max_offset_s=100)
    assert blamed(result) == expected(faults)
    assert {rank for f in result.findings for rank in (*f.ranks, *f.waiting)} == set(range(1024))


@settings(max_examples=120)
@given(SHAPES, st.floats(0.25, 1.5), st.floats(0, 2), st.sampled_from([0, 3, 30]), SEEDS)
def test_a_healthy_job_has_at_most_a_suspected_pause(writers, shape, when, skew_s, pause_s, seed):
    outcome = simulator.simulate(*shape, {}, seed, pause_s)
    chance = random.Random(seed)
    reads_s = [when * outcome.last_s + chance.uniform(0, skew_s) for _ in outcome.ran]
    findings = check(writers, outcome, reads_s.__getitem__, max_offset_s=100).findings
    waits_s = [
        read_s - ran.start_s
        for read_s, events in zip(reads_s, outcome.ran, strict=True)
        for ran in events
        if ran.start_s < read_s < ran.end_s
    ]
    assert all(finding.suspected for finding in findings)
    if max(waits_s, default=0) < 10:
        assert findings == ()
    elif max(waits_s) > 10.1 and max(reads_s) < 30:
        assert [(finding.kind, finding.ranks) for finding in findings] == [("missing", (0,))]


@given(SHAPES, st.floats(0.3, 0.7), SEEDS)
def test_a_healthy_job_that_is_killed_blames_no_one_rank(writers, shape, when, seed):
    outcome = simulator.simulate(*shape, {}, seed)
    kill_s = when * (outcome.last_s - 0.3)
    outcome.gone_s = dict.fromkeys(outcome.gone_s, (kill_s, None))
    [finding] = check(writers, outcome, lambda _: 100, max_offset_s=100).findings
    assert (finding.kind, len(finding.ranks)) == ("dead", len(outcome.ran))
    assert finding.suspected and "can't tell which died first" in finding.message


FIELDS = {
    "expert": "count",
    "expert_on_most": "count",
    "extra": "op",
    "cross": "order",
    "dtype_on_most": "dtype",
    "threads": "thread",
    "never_comes": None,
    "world_size": "world_size",
    "twin": "rank",
    "members": "members",
}


@pytest.mark.parametrize("kind", FIELDS)
@settings(max_examples=8)
@given(seed=SEEDS)
def test_slips_and_faults_of_the_set_up_give_the_exact_ranks(writers, kind, seed):
    [finding], ranks = check_drawn(writers, kind, seed)
    assert (finding.field, set(finding.ranks)) == (FIELDS[kind], ranks)
    if kind != "never_comes":
        assert ranks <= {rank for side in finding.sides for rank in side.ranks}


def test_records_without_stacks_are_aligned_by_their_sites(writers):
    [finding] = check_faulty(writers, (1, 2, 4), {5: "skip"}, "killed", 0, stacks=False).findings
    assert (finding.field, finding.ranks, finding.seq, finding.user_site) == ("site", (5,), 5, None)


def test_a_report_in_windows_finds_the_slip_too(writers, tmp_path):
    outcome = simulator.simulate(1, 2, 4, {5: "expert"}, faulty_step=100, experts=3)
    simulator.write(outcome, writers, tmp_path, lambda _: outcome.last_s + 15)
    report = commlens.load(tmp_path, window=1000).report()
    assert report.windows > 3
    assert [(each.field, each.ranks) for each in report.findings] == [("count", (5,))]


@pytest.mark.parametrize(("seen_ms", "blamed"), [(125, ("missing", (2,))), (105, ("dead", (0,)))])
def test_a_rank_that_was_alive_after_a_connection_broke_did_not_break_it_by_dying(
    writers, tmp_path, seen_ms, blamed
):
    ms = 10**6
    killed, cut_off = (writers.open(tmp_path, rank=rank, world_size=3) for rank in (0, 1))
    for writer in (killed, cut_off):
        writer.run(seq=1)
    killed.begin(seq=2, launch_ns=100 * ms)
    cut_off.run(seq=2, launch_ns=100 * ms, duration_ns=10 * ms, error="Connection closed by peer")
    killed.leave(seen_ms * ms)
    cut_off.leave(118 * ms, exit_code=1)
    assert [(each.kind, each.ranks) for each in commlens.load(tmp_path).check().findings] == [
        blamed
    ]


@pytest.mark.parametrize(
    ("ends_with", "kind"), [(signal.SIGKILL, "dead"), (signal.SIGTERM, "missing")]
)
def test_a_stuck_rank_that_is_killed_died_first_however_soon_its_launcher_ends_the_rest(
    writers, tmp_path, ends_with, kind
):
    ms = 10**6
    for rank, (end_ms, number) in enumerate([(3010, signal.SIGTERM), (3000, ends_with)]):
        writer = writers.open(tmp_path, rank=rank, world_size=2)
        writer.run(seq=1)
        if rank == 0:
            writer.begin(seq=2, launch_ns=ms)
        writer.leave(end_ms * ms)
        header = np.memmap(writer.path, HEADER, "r+", shape=1)
        header["ended_after_ns"] = header["ended_before_ns"] = end_ms * ms
        header["signal"] = number
    findings = commlens.load(tmp_path).check(2).findings
    assert [(each.kind, each.ranks) for each in findings] == [(kind, (1,))]
