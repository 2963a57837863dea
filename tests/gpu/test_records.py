"""What `make test-gpu` recorded, analysed on a machine that has all that commlens needs."""

import json
import os
import shutil

import polars as pl
import pytest

import commlens

DELAY_S = 0.1  # of rank 1 in training.py


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    if not (archive := os.environ.get("COMMLENS_TEST_GPU_ARCHIVE")):
        pytest.skip("COMMLENS_TEST_GPU_ARCHIVE must name the archive that `make test-gpu` has left")
    shutil.unpack_archive(archive, directory := tmp_path_factory.mktemp("visit"))
    return directory


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_training_gives_the_same_losses_as_without_us(visit, kind):
    ours, stock = (visit / name / "losses-0.json" for name in (kind, f"{kind}-without-us"))
    assert json.loads(ours.read_text()) == pytest.approx(json.loads(stock.read_text()), rel=1e-5)


@pytest.mark.parametrize("name", ["ddp", "fsdp", "fsdp-plugin"])
def test_the_late_rank_is_named_with_its_delay(visit, name):
    run = commlens.load(visit / name / "records")
    assert set(run.events["status"]) == {"ok"} and not run.check().findings
    found = run.report(steps=range(3, 23)).slowdowns[0]
    assert (found.ranks, found.cost_s) == ((1,), pytest.approx(DELAY_S, rel=0.3))


@pytest.mark.parametrize("name", ["ddp", "fsdp", "fsdp-plugin"])
def test_ops_last_as_long_as_the_profiler_says(visit, name):
    def durations(source):
        events = commlens.load(visit / name / source).events
        return events.select("rank", "group_id", "seq", ns=pl.col("end_ns") - pl.col("start_ns"))

    both = durations("records").join(durations("traces"), on=["rank", "group_id", "seq"])
    assert len(both) >= 8
    assert (both["ns"] / both["ns_right"]).median() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["hang", "hang-plugin", "hang-one-queue"])
def test_the_rank_that_never_came_is_named(visit, name):
    found = commlens.load(visit / name / "records").check().findings[0]
    assert (found.kind, found.ranks) == ("missing", (1,))
