"""A rank with very many events is read in parts, with the same result as in one."""

import numpy as np
import polars as pl
import pytest

from commlens.analysis.pipeline import Pipeline
from commlens.analysis.steps import lead
from commlens.readers.records.file import index_file, open_record
from commlens.readers.sources import read_tables
from commlens.record import decoding
from commlens.workers import InTurn
from support import native

STEP_NS, STEPS, SKIPPED, EVALUATED = 10**8, 400, (57, 201, 388), (120, 333)


def write(writers, directory, source):
    """Each step has three ops. A few steps skip their optimizer, and a few follow an evaluation."""
    with writers.open(directory) as writer:
        now_ns = rounds = 0
        for step in range(STEPS):
            sites = ["eval.py:1"] * 2 * (step in EVALUATED) + [f"train.py:{n}" for n in (1, 2, 3)]
            for site in sites:
                now_ns += STEP_NS // 3
                op = "barrier" if site.startswith("eval") else "all_reduce"
                size_bytes = 1000 * int(site[-1])
                writer.run(op, site=site, launch_ns=now_ns, size_bytes=size_bytes, step=step)
            if source == "marked":
                writer.step(step + 1, now_ns + 10_000)
            elif source == "optimizer" and step not in SKIPPED:
                writer.optimizer_step(rounds := rounds + 1, now_ns + 10_000)


@pytest.mark.parametrize("source", ["marked", "optimizer", "inferred"])
@pytest.mark.parametrize("part_events", [150, 301])
def test_its_steps_are_found_in_parts(writers, tmp_path, monkeypatch, source, part_events):
    write(writers, tmp_path, source)
    tables, sizes = read_tables([tmp_path], workers=InTurn()), []

    class Counting(InTurn):
        def map(self, function, shared, excerpts):
            sizes.extend(len(excerpt().columns["call"].values) for excerpt in excerpts)
            return super().map(function, shared, excerpts)

    whole = Pipeline(tables).steps
    monkeypatch.setattr(lead, "_PART_EVENTS", part_events)
    parts = Pipeline(tables, Counting()).steps
    assert max(sizes) < 1.1 * part_events
    assert (whole.source, whole.count) == (source, STEPS)
    assert whole.steps[whole.between_s > 0].tolist() == list(EVALUATED)
    for name in ("count", "sure", "warmup", "closing_line", "lengths_s", "between_s", "main_call"):
        assert np.array_equal(getattr(parts, name), getattr(whole, name)), name


@pytest.mark.parametrize("limit_bytes", [2**20, 2**22], ids=["wrapped", "whole"])
def test_its_index_is_made_without_holding_its_events(writers, tmp_path, monkeypatch, limit_bytes):
    with writers.open(tmp_path, limit_bytes=limit_bytes) as writer:
        table = native.launch_table([{"op": "all_reduce", "group": "a", "site": "a.py:1"}] * 5000)
        members = np.zeros(1, np.int64)
        table["members"], table["size"], table["peer"] = members.ctypes.data, 1, -1
        for part in range(5):
            table["launch_ns"] = table["end_ns"] = table["seq"] = 5000 * part + np.arange(5000)
            writer.run_table(table)
            writer.run(
                "barrier", site=f"b.py:{part}", launch_ns=5000 * (part + 1), error=f"e{part}"
            )
    whole = read_tables([tmp_path], workers=InTurn())
    monkeypatch.setattr(decoding, "_MOST_HEADS", 1000)
    monkeypatch.setattr(decoding, "_PART_ZONES", 8)
    index, thin = index_file(open_record(writer.path)), read_tables([tmp_path], workers=InTurn())
    assert len(index.piece.events) < len(index) / 60 and len(index) == whole.event_count
    assert thin.processes == whole.processes and (whole.dropped > 0) == (limit_bytes == 2**20)
    assert pl.concat(each.events() for each in thin.in_batches(4000)).equals(whole.events())
    assert whole.events()["error"][-1] == "e4"
