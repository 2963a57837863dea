"""No figure of a report or of its page contradicts another, whatever job is drawn."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commlens
from commlens.analysis.overview.building import build_overview
from commlens.views.terminal import report_text
from commlens.wording import time_text
from support import native, traces
from support.drawn_jobs import draw_job_of_any_severity
from support.simulator import simulate, write

MS = 10**6
ROUNDING_S = 1e-8
MOST_DRIFT = 1e-3  # between a rank's own clock, which times its ops, and the common one
ROW_KEY = ("op", "backend", "group", "group_size", "dtype", "bytes")
few = settings(max_examples=10)


def agreeing(path):
    """The report and the page's own figures, once they have been held against each other."""
    run = commlens.load(path)
    report = run.report()
    overview = build_overview(*run._analysed(None, None), report)

    durations_s = (pl.col("end_ns") - pl.col("start_ns")) / 1e9
    for row in report.ops:
        if row.duration_s is not None:
            same = (pl.col(key).eq_missing(getattr(row, key)) for key in ROW_KEY)
            events = run.events.filter(*same, status="ok")
            mean_s = events.select(durations_s.mean()).item()
            assert row.duration_s == pytest.approx(mean_s, rel=MOST_DRIFT)
            parts_s = [each or 0 for each in (row.wait_s, row.queue_s, row.transfer_s)]
            assert min(parts_s) >= -ROUNDING_S and sum(parts_s) <= row.duration_s + ROUNDING_S
            assert row.exposed_s <= row.total_duration_s * (1 + MOST_DRIFT)
    for row in overview.ops.drop_nulls("duration_s").fill_null(0).iter_rows(named=True):
        assert row["wait_s"] + row["transfer_s"] <= row["duration_s"] + ROUNDING_S

    if (steps := report.steps) and steps.idle_s:
        assert steps.exposed_s + steps.overlapped_s + steps.idle_s == pytest.approx(steps.mean_s)
    if overview.mean_step_s:
        work_s = overview.ranks["work_s"]
        assert overview.mean_step_s == pytest.approx(steps.mean_s)
        assert work_s.min() >= 0 and work_s.max() <= steps.mean_s + ROUNDING_S
        waits = ("communication", "waiting", "bubble")
        waits_s = sum(each.time_s for each in report.budget if each.part in waits)
        assert (work_s.mean() + waits_s) / steps.mean_s == pytest.approx(1, abs=0.02)
        if abs(waits_s - steps.exposed_s) > 0.01 * steps.mean_s:
            assert f"The budget's waits add up to {time_text(waits_s)}" in report_text(report)
    return report, overview


@few
@given(st.integers(0, 10**6))
def test_in_slow_jobs_of_any_shape(writers, seed):
    job, _ = draw_job_of_any_severity(seed, max_size=8)
    with tempfile.TemporaryDirectory() as directory:
        write(simulate(job), writers, Path(directory))
        _, overview = agreeing(directory)
    assert overview.mean_step_s


@few
@given(st.lists(st.tuples(*[st.integers(1, 300)] * 3, st.booleans()), min_size=2, max_size=8))
def test_where_some_sends_are_only_seen_to_end_later(writers, messages):
    with tempfile.TemporaryDirectory() as directory:
        sender, receiver = (writers.open(Path(directory), rank=r, world_size=2) for r in range(2))
        for seq, (wait_ms, transfer_ms, unseen_ms, is_seen_late) in enumerate(messages, 1):
            launch_ns, took_ns = seq * 1000 * MS, (wait_ms + transfer_ms) * MS
            took_ns += is_seen_late * unseen_ms * MS
            blocked_ns = launch_ns + is_seen_late * (took_ns - 1000)
            same = {"seq": seq, "timing": "observed", "async_op": True}
            times = {"launch_ns": launch_ns, "duration_ns": took_ns, "blocked_ns": blocked_ns}
            sender.run("send", peer=1, **same, **times)
            launch_ns += wait_ms * MS
            times = {"launch_ns": launch_ns, "duration_ns": transfer_ms * MS}
            receiver.run("recv", peer=0, blocked_ns=launch_ns, **same, **times)
        sender.close(), receiver.close()
        report, _ = agreeing(directory)
    [send] = (each for each in report.ops if each.op == "send")
    assert send.wait_s == pytest.approx(np.mean([each[0] for each in messages]) / 1000)


@few
@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 30))
def test_where_a_rank_waits_for_one_op_while_another_is_in_flight(
    writers, free_ms, held_ms, more_ms
):
    with tempfile.TemporaryDirectory() as directory:
        for rank in range(2):
            with writers.open(Path(directory), rank=rank, world_size=2) as writer:
                for step in range(6):
                    at_ns, same = 100 * step * MS, {"seq": step + 1, "step": step}
                    long_ns = (free_ms + held_ms + more_ms) * MS
                    writer.run(async_op=True, launch_ns=at_ns, duration_ns=long_ns, **same)
                    times = {"launch_ns": at_ns + free_ms * MS, "duration_ns": held_ms * MS}
                    writer.run(group="other", **times, **same)
                    writer.step(step + 1, at_ns + 99 * MS)
        steps = agreeing(directory)[0].steps
    assert steps.exposed_s == pytest.approx(held_ms / 1000)
    assert steps.overlapped_s == pytest.approx((free_ms + more_ms) / 1000)


@few
@given(st.lists(st.integers(0, 9000), max_size=4), st.integers(0, 40_000))
def test_in_traces_with_kernels_beside_an_op_and_hosts_that_run_ahead(kernels_us, ahead_us):
    def rows(rank):
        for row in traces.training_rows(rank, range(4)):
            # The hosts end the last step before their GPUs have.
            yield row | {"dur": row["dur"] - ahead_us * (row["name"] == "ProfilerStep#3")}
        for step in range(4):
            for at_us in kernels_us:
                yield traces.row("add", "kernel", step * traces.STEP_US + 80_100 + at_us, 500, 9, 0)

    with tempfile.TemporaryDirectory() as directory:
        for rank in range(2):
            traces.save(Path(directory, f"{rank}.json"), traces.trace(rows(rank), rank))
        report, overview = agreeing(directory)
    hidden_us = len({us for at_us in kernels_us for us in range(at_us, at_us + 500)})
    assert report.steps.overlapped_s == pytest.approx(hidden_us / 1e6, abs=1e-6)
    assert overview.mean_step_s


@few
@given(st.integers(4, 9), st.integers(1, 3), st.integers(0, 2))
def test_a_step_in_which_a_gpu_hangs_has_no_length(writers, stuck_step, steps_ahead, stuck_rank):
    with tempfile.TemporaryDirectory() as directory:
        for rank in range(3):
            identity = native.on_this_host(alive=False)
            writer = writers.open(Path(directory), rank=rank, world_size=3, **identity)
            for step in range(stuck_step + steps_ahead):
                # Once the GPUs are stuck, the hosts go on at their own pace until a queue is full.
                began_ns = (100 * min(step, stuck_step) + 20 * max(step - stuck_step, 0)) * MS
                fields = {"seq": step + 1, "step": step, "device": f"cuda:{rank}"}
                if step < stuck_step:
                    writer.run(launch_ns=began_ns + 80 * MS, duration_ns=10 * MS, **fields)
                elif rank != stuck_rank:
                    writer.begin(launch_ns=began_ns + 10 * MS, **fields)
                else:
                    break
                writer.step(step + 1, began_ns + (100 if step < stuck_step else 20) * MS)
            writer.leave(100_000 * MS, None, 0)
        report, overview = agreeing(directory)
    assert report.steps.mean_s == pytest.approx(0.1)
    assert overview.map.unfinished.tolist() == [overview.findings[0].step] == [stuck_step]
    assert np.isnan(overview.map.step_s[stuck_step:]).all()
