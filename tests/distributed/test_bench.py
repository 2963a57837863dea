"""`commlens bench`, and a report against it."""

import itertools
import json
import shutil
import sys
import time

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import commlens
from commlens.tables.bench import Measurement
from commlens.views.bench import bench_text
from commlens.workloads.fitting import fit_line
from commlens.workloads.options import OPS, BenchOptions
from commlens.workloads.world import slowest_s
from support import cli

pytestmark = pytest.mark.timed

QUICK = ["-b", "3K", "-e", "48K", "--warmup", 1, "--repeats", 3]
MODEL = """
    import os, time, torch, torch.distributed as dist
    def make():
        print("chatter")
        model = torch.nn.Linear(32, 16, bias=False)
        model.register_forward_hook(lambda *_: time.sleep(0.2 if dist.get_rank() == 2 else 0.02))
        return model, torch.ones(8, 32)
"""


def test_everything_on_one_machine_and_a_report_against_it(hook_built, tmp_path):
    cli.write_script(tmp_path / "model.py", MODEL)
    options = ["--nproc", 3, "--skew", "--model", "model.py:make", "--json", *QUICK]
    done = cli.commlens_cli("run", "-o", "out", cli.COMMLENS, "bench", *options, cwd=tmp_path)
    (tmp_path / "bench.json").write_text(done.stdout)
    bench = json.loads(done.stdout)

    sizes = [3072, 12288, 49152]
    rows = {(row["op"], row["bytes"]): row for row in bench["results"]}
    assert list(rows) == list(itertools.product(OPS, sizes))
    assert {row["wrong"] for row in bench["results"] + bench["skew"]} == {0}
    for op, factor in {"all_reduce": 4 / 3, "all_gather": 2 / 3, "send_recv": 1}.items():
        row = rows[op, 3072]
        assert row["busbw_bytes_per_s"] == pytest.approx(3072 / row["time_s"] * factor)
    assert [fit["op"] for fit in bench["fits"]] == list(OPS) and len(bench["skew"]) == 6
    assert [pair["ranks"] for pair in bench["pairs"]] == [[0, 1], [0, 2], [1, 2]]
    assert {device["flop"] for device in bench["devices"]} == {2 * 2 * 8 * 32 * 16}
    assert bench["devices"][2]["slow"]

    report = commlens.load(tmp_path / "out").report(baseline=tmp_path / "bench.json")
    assert {(row.bytes, row.count) for row in report.ops if row.op == "all_reduce"} == {
        (size, 3) for size in sizes
    }
    for row in report.ops:
        if row.op in OPS and row.busbw_bytes_per_s:
            reached = rows[row.op, row.bytes]["busbw_bytes_per_s"]
            assert row.baseline_share == pytest.approx(row.busbw_bytes_per_s.p50 / reached)
    assert (
        "of baseline"
        in cli.commlens_cli("report", "out", "--baseline", "bench.json", cwd=tmp_path).stdout
    )
    refusal = cli.commlens_cli("report", "out", "--baseline", "model.py", cwd=tmp_path, status=2)
    assert "model.py can't be used: it is not the UTF-8 JSON of `commlens bench`" in refusal.stderr


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_under_a_launcher(hook_built, launcher):
    command = [*cli.TORCHRUN, "--nproc-per-node", 2]
    if launcher == "mpirun":
        if not shutil.which("mpirun"):
            pytest.skip("mpirun is not installed")
        command = [*cli.mpirun(2), sys.executable]
    options = ["--ops", "broadcast", "--dtype", "bfloat16", "--no-flops", *QUICK]
    lines = cli.run(
        *command, "-m", "commlens", "bench", *options, env=cli.MPI_ENVIRONMENT
    ).stdout.splitlines()
    assert lines[0].startswith("broadcast on 2 ranks and gloo reaches") and len(lines) == 7
    assert lines[4].split()[:5] == ["3072", "1536", "bfloat16", "none", "0"]


@pytest.mark.smoke
def test_wrong_results_and_a_slow_link_are_found(run_job):
    def job(rank):
        import torch

        from commlens.workloads import bench
        from commlens.workloads.launch import Place
        from commlens.workloads.world import World

        exchange = dist.batch_isend_irecv

        def slowly(ops):
            time.sleep(0.3 if {rank, ops[0].peer} == {1, 3} else 0.05)
            return exchange(ops)

        def broadcast_badly(tensor, root, real=dist.broadcast):
            real(tensor, root)
            tensor[:5] += rank == 2

        dist.batch_isend_irecv, dist.broadcast = slowly, broadcast_badly
        options = BenchOptions(["broadcast"], [1024], "float32", 1, 3, None, True, False, None)
        return bench.run(World(Place(rank, 4, rank, 4), "gloo", torch.device("cpu")), options)

    result = run_job(job, 4)[0]
    assert result.wrong == 5 and len(result.pairs) == 6
    assert [pair.ranks for pair in result.pairs if pair.slow] == [(1, 3)]
    text = bench_text(result)
    assert text.startswith("5 elements came out wrong.") and "between ranks 1 and 3 is slow" in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "give --nproc N"),
        (["--nproc", 2, "--ops", "all_reduce,scan"], "--ops has scan"),
        (["--nproc", 2, "-e", "64T"], "of memory for 2 ranks"),
        (["--nproc", 2, "--model", "nowhere:make"], "No module named 'nowhere'"),
    ],
)
def test_what_cant_work_is_refused(hook_built, options, cause):
    done = cli.commlens_cli("bench", *options, status=2)
    assert cause in done.stderr and "Traceback" not in done.stderr


@given(st.floats(1e-6, 1e-3), st.floats(1e8, 1e12))
def test_the_fit_finds_the_latency_and_the_bandwidth(latency_s, bandwidth):
    sizes = [4**power for power in range(3, 16)]
    fit = fit_line(
        [Measurement("op", size, 0, latency_s + size / bandwidth, 1, 1, 0) for size in sizes]
    )
    assert (fit.latency_s, fit.algbw_bytes_per_s) == pytest.approx((latency_s, bandwidth), rel=1e-6)
    assert fit.max_error < 1e-6


def test_a_time_is_the_slowest_ranks_median_without_its_wait():
    early = [(0, 11), (0, 50), (0, 11)]
    late = [(10, 12), (10, 13), (10, 90)]

    assert slowest_s([early, late]) == slowest_s([late, early]) == 3
