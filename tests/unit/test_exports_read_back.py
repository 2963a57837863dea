"""Our own exports, as input."""

import random

import pytest

import commlens
from support import cli, simulator, traces
from support.garbling import garbled
from support.results import differences


@pytest.fixture(scope="module", params=["records", "traces"])
def source(request, writers, tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    if request.param == "records":
        job = simulator.Job(pp=2, dp=2, tp=2, steps=6, ranks_per_host=4, max_offset_s=1)
        simulator.write(simulator.simulate(job), writers, directory)
    for rank in range(2 * (request.param == "traces")):
        rows = traces.training_rows(rank, range(5))
        traces.save(directory / f"{rank}.json", traces.trace(rows, rank))
    return directory


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_an_export_has_the_same_events_and_op_statistics(source, tmp_path, kind):
    cli.commlens_cli("export", source, "--format", kind, "-o", tmp_path / "events")
    ours, theirs = commlens.load(source), commlens.load(tmp_path / "events")
    assert theirs.events.equals(ours.events)
    ops = [run.report().to_dict()["ops"] for run in (ours, theirs)]
    assert differences(*ops, lambda _: 1e-4) == []


def test_a_garbled_export_gives_a_report_or_a_message(source, tmp_path):
    lines = commlens.load(source).events.head(8).write_ndjson().encode()
    for data in garbled(lines, random.Random(0), 150):
        (path := tmp_path / "events.jsonl").write_bytes(data)
        try:
            assert commlens.load(path).report().events
        except commlens.InputError as error:
            assert str(error)


def test_a_csv_export_says_which_formats_read_back(source, tmp_path):
    cli.commlens_cli("export", source, "--format", "csv", "-o", tmp_path / "events.csv")
    with pytest.raises(commlens.InputError, match="export as Parquet or JSON Lines"):
        commlens.load(tmp_path / "events.csv")
