"""torch.profiler traces of real jobs, from other projects."""

import gzip
import json

import polars as pl
import pytest

import commlens
from support.cli import shared_data


@pytest.fixture(scope="module")
def nanogpt():
    return commlens.load(shared_data("kineto/nanogpt-8-gpus"))


def test_params_figures_for_a_real_nccl_trace():
    report = commlens.load(shared_data("kineto/nccl-rank0-of-2.json.gz")).report()
    expected = {
        ("all_reduce", 8_196_000): (3940.321, 2.367),
        ("all_reduce", 9_724_160): (1949.083, 5.040),
        ("all_reduce", 26_255_360): (3599.312, 8.543),
        ("all_reduce", 26_550_272): (2404.885, 11.113),
        ("all_reduce", 31_502_336): (3693.785, 10.013),
        ("broadcast", 424): (7.776, 0.053),
        ("broadcast", 212_480): (30.336, 7.010),
    }
    assert {(op.op, op.bytes): op.count for op in report.ops} == dict.fromkeys(expected, 3)
    for op in report.ops:
        duration_us, busbw = expected[op.op, op.bytes]
        assert op.duration_s * 1e6 == pytest.approx(duration_us, abs=0.002)
        assert op.raw_busbw_bytes_per_s.mean / 1e9 == pytest.approx(busbw, abs=0.005)
        assert op.wait_s is op.busbw_bytes_per_s is None
    assert report.steps.mean_s * 1e3 == pytest.approx(222.368, abs=0.001)
    assert report.shared_busbw_bytes_per_s / 1e9 == pytest.approx(6.556, abs=0.005)


def test_a_real_gloo_trace_and_real_old_nccl_traces():
    report = commlens.load(shared_data("kineto/gloo-rank34-of-300.json.gz")).report()
    assert (report.ranks, report.world_size) == ((34,), 300)
    assert sorted((op.bytes // 4, op.count) for op in report.ops) == [(321_271, 5), (2_082_411, 5)]

    run = commlens.load(shared_data("kineto/two-of-128"))
    assert dict(run.events.filter(rank=0)["op"].value_counts().rows()) == {
        "all_reduce": 4,
        "all_to_all": 4,
        "all_gather": 2,
    }
    assert len(run.events.drop_nulls("bytes")) == 20
    assert run.report().stragglers == run.check().findings == ()


def test_kernels_from_before_the_profile_are_set_apart(nanogpt):
    assert nanogpt.events.group_by("rank").len()["len"].to_list() == [56] * 8
    report = nanogpt.report()
    [warning] = report.warnings
    assert warning.startswith("189 communication kernels launched before the profile began")
    assert sum(op.count for op in report.ops) == 56
    for op in report.ops:
        assert op.wait_s + op.queue_s + op.transfer_s == pytest.approx(op.duration_s)


def test_exposed_time_is_when_only_communication_kernels_run(nanogpt):
    path = sorted(shared_data("kineto/nanogpt-8-gpus").iterdir())[0]
    trace = json.loads(gzip.decompress(path.read_bytes()))
    kernels = [row for row in trace["traceEvents"] if row.get("cat") == "kernel"]
    events = nanogpt.events.filter(rank=trace["distributedInfo"]["rank"])
    origin_ns = trace["baseTimeNanoseconds"]
    computing = {
        us
        for row in kernels
        if "nccl" not in row["name"].split("(")[0] or "triton" in row["name"]
        for us in range(round(row["ts"]), round(row["ts"] + row["dur"]))
    }
    spans_us = events.select((pl.col("start_ns", "end_ns") - origin_ns) // 1000).rows()
    communicating = {us for span in spans_us for us in range(*span)}
    hidden_us = events["hidden_ns"].sum() / 1000
    assert hidden_us == pytest.approx(len(communicating & computing), rel=0.01)
    assert nanogpt.report().steps.exposed_s > 0


def test_all_reduces_outside_nccl_are_counted():
    events = commlens.load(shared_data("kineto/vllm-rank-of-8.json.gz")).events
    own = events.filter(backend="symm_mem", op="all_reduce")
    assert (len(own), len(events.filter(op="all_gather", backend="nccl"))) == (73, 1)
    assert (own["end_ns"] - own["start_ns"]).sum() / 1e6 == pytest.approx(2.12, abs=0.005)


def test_diff_shows_a_change_in_overlap():
    before, after = (
        commlens.load(shared_data(f"kineto/nanogpt-overlap/{name}.json.gz"))
        for name in ("before", "after")
    )
    diff = before.diff(after)
    shares = diff.hidden_share.before, diff.hidden_share.after
    assert shares == pytest.approx((0.28, 0.34), abs=0.006)
    assert diff.exposed_s.after < diff.exposed_s.before
