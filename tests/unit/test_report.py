"""`report` and `export`, on records whose truth is known."""

import contextlib
import json
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import commlens
from commlens.tables.schemas import FIELDS
from commlens.views.terminal import report_text
from support.cli import commlens_cli
from support.native import on_this_host

MS = 10**6


@contextlib.contextmanager
def world(writers, directory, size):
    here = on_this_host(alive=True)  # or a reader would wait for a heartbeat
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(writers.open(directory, rank=rank, world_size=size, **here))
            for rank in range(size)
        ]


@pytest.fixture
def ranks(writers, tmp_path):
    with world(writers, tmp_path, 2) as opened:
        yield opened


def rows(directory, *names):
    ops = commlens.load(directory).report().ops
    return [tuple(getattr(row, name) for name in names) for row in ops]


def test_counts_sizes_times_and_the_first_screen(writers, tmp_path):
    with world(writers, tmp_path, 2) as ranks:
        for step in range(5):
            for writer, start_ms in zip(ranks, (70, 90), strict=True):
                times = {
                    "launch_ns": (100 * step + start_ms) * MS,
                    "duration_ns": (100 - start_ms) * MS,
                }
                writer.run(seq=step + 1, step=step, size_bytes=10**6, **times)
                writer.step(step + 1, (step + 1) * 100 * MS)

    report = json.loads(commlens_cli("report", tmp_path, "--json").stdout)
    head = {
        "schema": 1,
        "world_size": 2,
        "ranks": [0, 1],
        "events": 10,
        "dropped": 0,
        "warnings": [],
    }
    assert {key: report[key] for key in head} == head
    assert report["steps"].pop("between_after") == []
    assert report["steps"] == pytest.approx(
        {"count": 5, "mean_s": 0.1, "source": "marked", "estimated": False}
        | {"wait_s": 0.01, "transfer_s": 0.01, "idle_s": 0.08, "blocked_s": 0.02, "overlapped_s": 0}
        | {"exposed_s": 0.02}
        | {"warmup": 1, "median_s": 0.1, "p90_s": 0.1, "between_s": 0}
        | {"microbatches": None, "sure": True, "slower_from": None}
    )
    [row] = report["ops"]
    bandwidths = [row.pop(f"{name}_bytes_per_s") for name in ("algbw", "busbw", "raw_busbw")]
    assert row == pytest.approx(
        {"op": "all_reduce", "backend": "gloo", "group": "default", "group_size": 2}
        | {"dtype": "float32", "bytes": 10**6, "count": 5, "events": 10}
        | {"failed": 0, "pending": 0, "upper_bound": False}
        | {"duration_s": 0.02, "max_duration_s": 0.03, "total_duration_s": 0.1}
        | {"wait_s": 0.01, "queue_s": 0, "transfer_s": 0.01, "exposed_s": 0.1}
    )
    assert (
        bandwidths[:2]
        == [pytest.approx(dict.fromkeys(["mean", "p01", "p50", "p90", "p99"], 1e8))] * 2
    )
    assert [bandwidths[2]["mean"], report["shared_busbw_bytes_per_s"]] == pytest.approx(
        [2e8 / 3] * 2
    )
    assert report["clocks"] == [
        {"rank": 1, "offset_s": 0, "error_s": 0, "drift_ppm": 0, "drift_error_ppm": 0}
    ]
    assert commlens_cli("report", tmp_path).stdout.splitlines() == [
        "Step time is 100 ms, and could be about 80 ms. The bottleneck is a straggler.",
        "",
        "  compute   in no phase that is on record     80 ms   80%",
        "  default   transfer 10 ms, waiting 10 ms     20 ms   20%",
        "",
        "Straggler: rank 1 is 20 ms late per step for all_reduce at train.py:1. "
        "Fixing it gains 20 ms per step.",
        "",
        "2 ranks ran 5 operations on gloo, in 5 steps of 100 ms "
        "(median 100 ms, after 1 of warm-up).",
        "Exposed communication is 20 ms, or 20% of the step; no communication overlaps compute.",
        "",
        "op          group        dtype       size  count  duration   wait  queue  transfer"
        "     busbw",
        "all_reduce  default (2)  float32  977 KiB      5     20 ms  10 ms      0     10 ms"
        "  100 MB/s",
    ]


@pytest.mark.parametrize(
    ("op", "factor"),
    [("all_reduce", 1.5), ("all_gather", 0.75), ("reduce_scatter", 0.75), ("broadcast", 1)],
)
def test_bus_bandwidth_follows_nccl_tests(writers, tmp_path, op, factor):
    with world(writers, tmp_path, 4) as ranks:
        for writer in ranks:
            writer.run(op, seq=1, size_bytes=10**6, duration_ns=MS)
            writer.run("barrier", seq=2, size_bytes=0, launch_ns=2 * MS)
    row, barrier = commlens.load(tmp_path).report().ops
    assert (row.algbw_bytes_per_s.p50, row.busbw_bytes_per_s.p50) == pytest.approx(
        (1e9, factor * 1e9)
    )
    assert (barrier.algbw_bytes_per_s, barrier.busbw_bytes_per_s) == (None, None)


def test_events_that_cannot_be_used_are_counted_by_reason(ranks, tmp_path):
    ranks[0].run("broadcast", seq=1)
    ranks[1].run("barrier", seq=1)
    ranks[0].run(seq=2)
    ranks[1].run(seq=2, error="lost")
    ranks[0].begin(seq=3)
    ranks[0].run(group="old", seq=1, seq_aligned=False)
    report = commlens.load(tmp_path).report()
    assert report.unused == {
        "mismatched": 2,
        "peers_missing": 1,
        "failed": 1,
        "pending": 1,
        "unnumbered": 1,
    }
    assert {row.transfer_s for row in report.ops} == {None}
    assert (
        report_text(report)
        .splitlines()[-1]
        .startswith("Events without a transfer time: 2 whose ranks")
    )


@given(
    st.lists(
        st.tuples(st.sampled_from(["all_reduce", "send"]), st.integers(0, 1), st.integers(1, 3))
    )
)
def test_a_collective_counts_once_and_a_message_each_time(writers, job):
    with tempfile.TemporaryDirectory() as directory:
        with world(writers, Path(directory), 4) as ranks:
            for seq, (op, parity, size_bytes) in enumerate(job):
                members = [parity, parity + 2]
                for rank in members[: 1 if op == "send" else 2]:
                    ranks[rank].run(op, group="dp", members=members, seq=seq, size_bytes=size_bytes)
        counts = {(op, size): n for op, size, n in rows(directory, "op", "bytes", "count")}
    assert counts == Counter((op, size_bytes) for op, _, size_bytes in job)


def test_an_uneven_collective_is_one_op_as_large_as_its_largest_rank(ranks, tmp_path):
    for writer, size_bytes in zip(ranks, (10, 400), strict=True):
        writer.run("all_to_all", seq=1, size_bytes=size_bytes)
    assert rows(tmp_path, "bytes", "count", "events") == [(400, 1, 2)]


def test_numbers_that_do_not_line_up_are_not_matched(ranks, tmp_path):
    for seq in (1, 2):
        ranks[0].run(seq=seq)
        ranks[1].run(seq=seq + 40, seq_aligned=False)
    assert rows(tmp_path, "count", "events") == [(2, 4)]


def test_only_timed_successes_have_times(ranks, tmp_path):
    ranks[0].run(seq=1, duration_ns=2 * MS)
    ranks[0].run(seq=2, duration_ns=900 * MS, error="Timed out\nat frame 1")
    ranks[0].begin(seq=3)
    ranks[1].end(ranks[1].begin("barrier", timing="launch"))
    ranks[1].run("recv", timing="observed", async_op=True, duration_ns=MS)

    report = commlens.load(tmp_path).report()
    assert rows(tmp_path, "op", "duration_s", "failed", "pending", "upper_bound") == [
        ("all_reduce", 0.002, 1, 1, False),
        ("recv", 0.001, 0, 0, True),
        ("barrier", None, 0, 0, False),
    ]
    text = report_text(report)
    assert "<=1 ms" in text
    assert "1 event on rank 0 failed; all_reduce on rank 0: Timed out\n" in text
    assert "1 event on rank 0 had not been seen to end" in text
    assert "Only the launch is known of 1 event on rank 1" in text


def test_no_communication_is_said_in_words(writers, tmp_path):
    writers.open(tmp_path).close()
    assert (
        report_text(commlens.load(tmp_path).report()) == "No communication was recorded on 1 rank."
    )


def test_many_sizes_stay_on_one_screen(ranks, tmp_path):
    for seq in range(500):
        ranks[0].run(seq=seq, size_bytes=seq)
    text = report_text(commlens.load(tmp_path).report())
    assert len(text.splitlines()) < 24
    assert "256 B - 499 B    244" in text


def test_names_stay_text(ranks, tmp_path):
    name = "\x1b[2J\n\u202e=1+1"
    ranks[0].run(group=name, error=name)
    ranks[0].run(group=name)
    assert commlens_cli("report", tmp_path).stdout.replace("\n", "").isprintable()
    exported = commlens_cli("export", tmp_path).stdout
    assert [json.loads(line)["group"] for line in exported.split("\n")[:-1]] == [name] * 2


def test_export_has_every_field_and_spares_records(ranks, tmp_path):
    for writer in ranks:
        writer.run(seq=1, shape=(2, 3))
    commlens_cli("export", tmp_path, "--format", "jsonl", "-o", tmp_path / "out.jsonl")
    events = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert events == commlens.load(tmp_path).events.to_dicts()
    assert [(tuple(event), event["input_shapes"]) for event in events] == [(FIELDS, [[2, 3]])] * 2

    assert (
        "won't be overwritten"
        in commlens_cli("export", tmp_path, "-o", ranks[0].path, status=2).stderr
    )
    assert "can't be written" in commlens_cli("export", tmp_path, "-o", tmp_path, status=2).stderr
    assert "'xml'" in commlens_cli("export", tmp_path, "--format", "xml", status=2).stderr


def test_a_wait_that_is_seen_after_ddps_buckets_does_not_hide_the_wait_for_them(writers, tmp_path):
    """With `find_unused_parameters`, DDP then waits for its map of the used ones."""
    bucket = {"size_bytes": 10**6, "async_op": True, "future_taken": True}
    with world(writers, tmp_path, 2) as ranks:
        for step in range(10):
            for writer, work_ms in zip(ranks, (30, 90), strict=True):
                launch_ns, end_ns = (100 * step + work_ms) * MS, (100 * step + 95) * MS
                ticket = writer.begin(launch_ns=launch_ns, seq=2 * step + 1, step=step, **bucket)
                writer.end(ticket, end_ns)
                used = writer.begin(
                    launch_ns=launch_ns + MS, seq=2 * step + 2, step=step, async_op=True
                )
                writer.end(used, end_ns + 2 * MS, blocked_ns=end_ns + MS)
                writer.step(step + 1, (step + 1) * 100 * MS)

    [slowdown] = commlens.load(tmp_path).report().slowdowns
    assert (slowdown.kind, slowdown.ranks) == ("rank", (1,))
    assert slowdown.cost_s == pytest.approx(0.06, rel=0.05)
