"""Exports. What users named stays text in all of them."""

import csv
import json
from collections import defaultdict

import polars as pl
import pytest

import commlens
from commlens.tables.schemas import FIELDS
from support.cli import commlens_cli
from support.nasty import NASTY, write_nasty
from support.simulator import Job, Slow, simulate, write

SLOW_RANK = 1


@pytest.fixture(scope="module")
def records(writers, tmp_path_factory):
    job = Job(pp=2, dp=2, microbatches=2, steps=8, slow=(Slow(SLOW_RANK, 0.05, range(3, 7)),))
    job = Job(**vars(job) | {"ranks_per_host": 1, "max_offset_s": 100})
    write(simulate(job), writers, directory := tmp_path_factory.mktemp("records"))
    return directory


@pytest.fixture(scope="module")
def nasty(writers, tmp_path_factory):
    return write_nasty(writers, tmp_path_factory.mktemp("nasty"))


def export(path, form, tmp_path):
    commlens_cli("export", path, "--format", form, "-o", tmp_path / form)
    return tmp_path / form


def test_parquet_and_csv_have_every_event_and_field(records, tmp_path):
    events = commlens.load(records).events
    assert pl.read_parquet(export(records, "parquet", tmp_path)).equals(events)
    with export(records, "csv", tmp_path).open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert tuple(rows[0]) == FIELDS
    assert [int(row["end_ns"]) for row in rows] == events["end_ns"].to_list()
    assert [json.loads(row["input_shapes"]) for row in rows] == events["input_shapes"].to_list()


def test_the_timeline_has_tracks_parts_and_arrows_on_one_clock(records, tmp_path):
    rows = json.loads(export(records, "perfetto", tmp_path).read_text())["traceEvents"]
    names = {(row["name"], row["pid"], row["tid"]): row["args"] for row in rows if row["ph"] == "M"}
    ranks = {pid: args["name"] for (kind, pid, _), args in names.items() if kind == "process_name"}
    assert sorted(ranks.values()) == [f"rank {rank}" for rank in range(4)]
    tracks = {args["name"] for (kind, *_), args in names.items() if kind == "thread_name"}
    assert {"dp", "dp (2)", "pp send", "pp recv"} <= tracks

    slices = defaultdict(list)
    for row in rows:
        if row["ph"] == "X":
            start_ns = round(row["ts"] * 1000)
            slices[row["cat"], row["pid"], row["tid"]].append(
                (start_ns, start_ns + round(row["dur"] * 1000), row)
            )
    ops = {
        key[1:]: sorted(found, key=lambda each: each[0])
        for key, found in slices.items()
        if key[0] == "op"
    }
    assert sum(map(len, ops.values())) == len(commlens.load(records).events)
    assert max(end for found in ops.values() for _, end, _ in found) < 3e9  # and not 100 s apart

    def op_at(row):
        [found] = [
            op
            for start, end, op in ops[row["pid"], row["tid"]]
            if start <= round(row["ts"] * 1000) < end
        ]
        return found

    parts = [row for row in rows if row.get("cat") == "part"]
    assert {row["name"] for row in parts} >= {"wait", "transfer"}
    for part in parts:
        assert part["dur"] / 1e6 == pytest.approx(
            op_at(part)["args"][f"{part['name']}_s"], abs=1e-8
        )

    sources = {row["id"]: row for row in rows if row["ph"] == "s"}
    arrows = [(sources[row["id"]], row) for row in rows if row["ph"] == "f"]
    assert all(source["ts"] <= target["ts"] for source, target in arrows)
    messages = [(op_at(a)["name"], op_at(b)["name"]) for a, b in arrows if a["name"] == "message"]
    assert len(messages) >= 60 and set(messages) == {("send", "recv")}
    late = [
        ranks[a["pid"]] for a, b in arrows if a["name"] == "late rank" and op_at(b)["dur"] > 30_000
    ]
    assert f"rank {SLOW_RANK}" in late


def test_names_stay_text_in_the_terminal_and_in_exports(nasty, tmp_path):
    for command in (["report"], ["report", "--by", "site"], ["check"], ["top"], ["diff", nasty]):
        shown = commlens_cli(*command, nasty, status=None).stdout
        assert "=1+1" in shown and shown.replace("\n", "").isprintable()
    with export(nasty, "csv", tmp_path).open(newline="") as file:
        groups = [row["group"] for row in csv.DictReader(file)][:4]
    assert groups == [NASTY[0], "'=1+1", r"\x1b[2J\x07", r'<a href="x">"a,\nb"</a>']
    rows = json.loads(export(nasty, "perfetto", tmp_path).read_text())["traceEvents"]
    assert {row["args"]["name"] for row in rows if row["name"] == "thread_name"} == set(NASTY)


def test_no_output_overwrites_the_input(tmp_path):
    (trace := tmp_path / "rank-0.json").write_text('{"traceEvents": []}')
    for command in (["export", tmp_path, "-o", trace], ["report", tmp_path, "--html", trace]):
        assert "won't be overwritten" in commlens_cli(*command, status=2).stderr
    assert "No communication was recorded" in commlens_cli("report", tmp_path).stdout
