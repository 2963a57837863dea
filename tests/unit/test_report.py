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
from commlens.tables import FIELDS
from commlens.views.terminal import report_text
from support.cli import commlens_cli

MS = 10**6


@contextlib.contextmanager
def world(writers, directory, size):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(writers.open(directory, rank=rank, world_size=size))
            for rank in range(size)
        ]


@pytest.fixture
def ranks(writers, tmp_path):
    with world(writers, tmp_path, 2) as opened:
        yield opened


def rows(directory, *names):
    ops = commlens.load(directory).report().ops
    return [tuple(getattr(row, name) for name in names) for row in ops]


def test_counts_sizes_and_times(writers, tmp_path):
    with world(writers, tmp_path, 2) as ranks:
        for step in range(3):
            for writer, duration_ms in zip(ranks, (30, 10), strict=True):
                writer.run(seq=step + 1, step=step, size_bytes=2**20, duration_ns=duration_ms * MS)
                writer.step(step + 1, (step + 1) * 100 * MS)

    assert json.loads(commlens_cli("report", tmp_path, "--json").stdout) == {
        "schema": 1,
        "world_size": 2,
        "ranks": [0, 1],
        "events": 6,
        "dropped": 0,
        "steps": {"count": 3, "mean_s": pytest.approx(0.1), "source": "marked"},
        "ops": [
            {"op": "all_reduce", "backend": "gloo", "group": "default", "group_size": 2}
            | {"dtype": "float32", "bytes": 2**20, "count": 3, "events": 6}
            | {"failed": 0, "pending": 0, "upper_bound": False}
            | {"duration_s": pytest.approx(0.02), "max_duration_s": pytest.approx(0.03)}
            | {"total_duration_s": pytest.approx(0.06)}
        ],
        "warnings": [],
    }
    assert commlens_cli("report", tmp_path).stdout.splitlines()[:4] == [
        "2 ranks ran 3 operations in 3 steps of 100 ms. "
        "The most time, 60 ms, went to all_reduce of 1 MiB on default.",
        "",
        "op          backend  group    dtype    ranks   size  count   mean    max  total",
        "all_reduce  gloo     default  float32      2  1 MiB      3  20 ms  30 ms  60 ms",
    ]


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
    assert len(text.splitlines()) < 30
    assert "and 480 operations in 480 more rows" in text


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
