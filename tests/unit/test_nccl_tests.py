"""The output of nccl-tests, as a baseline."""

import dataclasses
import json
import random

import pytest

import commlens
from commlens.readers.bench.reader import read_bench
from support import traces
from support.cli import shared_data
from support.garbling import garbled

DEVICES = "".join(f"#  Rank {r} Group 0 Pid 7 on node0 device {r} [0x1b] GPU\n" for r in range(4))
HEADINGS = """\
#                                          out-of-place                 in-place
#     size    count   type  redop  root    time  algbw  busbw #wrong    time  algbw  busbw #wrong
#      (B)  (elements)                     (us) (GB/s) (GB/s)           (us) (GB/s) (GB/s)
"""
ROWS = """\
   1000000   250000  float    sum    -1   100.0  10.00  15.00      0    90.0  11.11  16.67      0
   4000000  1000000  float    sum    -1   5000.   0.80   1.20      0   190.0  21.05  31.58      0
# Avg bus bandwidth    : 16.1
"""
OUTPUT = f"# Using devices\n{DEVICES}{HEADINGS}{ROWS}"
NCCL_LINE = "node0:71:71 [0] NCCL INFO Connected all rings\n"
NCCL_WARNING = "[2026-01-05 10:00:01] node0:71:90 [0] net_ib.cc:20 NCCL WARN NET/IB : port error\n"
SPLIT_DEVICES = "".join(
    f"#  Rank {r:2} Group {r % 3:2} Pid 7 on node0 device {r} [0x1b] GPU\n" for r in range(12)
)
AS_JSON = {
    "version": 1,
    "args": ["./build/all_reduce_perf", "-g", "2"],
    "nccl_version": 22809,
    "config": {
        "nthreads": 1,
        "ngpus": 2,
        "devices": [{"rank": 2 * process, "group": process % 2} for process in range(4)],
    },
    "results": [
        {
            "size": size,
            "count": size // 4,
            "type": "float",
            "redop": "sum",
            "root": "    -1",
            "out_of_place": {"time": time, "alg_bw": algbw, "bus_bw": busbw, "nwrong": None},
        }
        for size, time, algbw, busbw in [
            (0, 1.0, "nan", "nan"),
            (10**6, 100.0, 10.0, 15.0),
            (4 * 10**6, 5000.0, 0.8, 1.2),
        ]
    ],
}


def read(directory, text):
    (path := directory / "out.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_bench(path)


@pytest.mark.parametrize(
    "text",
    [
        OUTPUT,
        "# Collective test starting: all_reduce_perf\n" + OUTPUT,
        "\ufeff" + OUTPUT.replace("\n", "\r\n"),
        "".join(f"[1,0]<stdout>:{line}\n" for line in OUTPUT.splitlines()),
        OUTPUT.replace("-1   100.0", f"-1{NCCL_LINE}   100.0".replace("-1n", "-1 n")),
        OUTPUT.replace("    -1", f"    -1{NCCL_LINE}").replace("  0    9", f"  0{NCCL_LINE}    9"),
        OUTPUT.replace("    -1", f"    -1{NCCL_LINE}\n{NCCL_LINE}").replace("node0", "0a3f"),
        OUTPUT.replace("    -1", f"    -1\n{NCCL_WARNING}"),
        OUTPUT.replace(DEVICES, SPLIT_DEVICES),
        OUTPUT.encode("utf-16"),
        json.dumps(AS_JSON),
        json.dumps(AS_JSON).replace('"time": ', '"cpu_time": 3, "_": '),
        OUTPUT.split("# Avg")[0] + "  16000000  4000000  float    sum",
    ],
    ids=[
        "unnamed",
        "named",
        "from Windows",
        "under mpirun",
        "with NCCL_DEBUG",
        "with NCCL's lines against a cell",
        "on a host whose name begins with a digit",
        "with a warning",
        "with NCCL_TESTS_SPLIT",
        "UTF-16",
        "JSON",
        "JSON with -C 1",
        "cut off",
    ],
)
def test_the_out_of_place_figures_are_read(tmp_path, text):
    bench = read(tmp_path, text)
    assert (bench.backend, bench.world_size, bench.dtype) == ("nccl", 4, "float32")
    assert [(each.op, each.bytes, each.busbw_bytes_per_s) for each in bench.results] == [
        ("all_reduce", 10**6, 15e9),
        ("all_reduce", 4 * 10**6, 1.2e9),
    ]


def test_the_time_of_a_launch_is_not_taken_for_the_ops(tmp_path):
    launches = OUTPUT.replace("   time", "cputime").replace("100.0", "  4.1")
    [result] = read(tmp_path, launches).results
    assert (result.time_s, result.busbw_bytes_per_s) == pytest.approx((100e-6, 15e9))
    with pytest.raises(commlens.InputError, match="run it without -C 1"):
        read(tmp_path, launches.replace("10.00  15.00", " 0.02   0.03"))


def test_a_report_is_set_against_it(tmp_path):
    for rank in range(2):
        rows = traces.training_rows(rank, range(5))
        traces.save(tmp_path / f"job/{rank}.json", traces.trace(rows, rank))
    (baseline := tmp_path / "out.txt").write_text(OUTPUT)
    [op] = commlens.load(tmp_path / "job").report(baseline=baseline).ops
    assert op.baseline_share == pytest.approx(0.4 / 1.2, rel=0.01)

    shouted = dataclasses.replace(read_bench(baseline), backend="NCCL")
    baseline.write_text(json.dumps(shouted.to_dict()))
    assert commlens.load(tmp_path / "job").report(baseline=baseline).ops == (op,)


def test_a_table_that_fits_two_programs_is_refused(tmp_path):
    gathers = OUTPUT.replace(" sum", "none").replace("15.00", " 7.50")
    with pytest.raises(commlens.InputError, match="doesn't say which program"):
        read(tmp_path, gathers)


def test_programs_that_ran_one_after_another_are_told_apart(tmp_path):
    names = "all_gather", "alltoall", "sendrecv"
    bench = read(
        tmp_path, "".join(f"# Collective test starting: {n}_perf\n{OUTPUT}" for n in names)
    )
    assert [each.op for each in bench.results[::2]] == ["all_gather", "all_to_all", "send_recv"]


def test_five_real_programs_in_one_file():
    bench = read_bench(shared_data("nccl-tests/80-gpus.log"))
    assert (bench.world_size, len({each.op for each in bench.results})) == (80, 5)
    assert bench.busbw_at("all_reduce", 2**30) == pytest.approx(344.87e9)


def test_garbled_output_gives_sound_figures_or_a_message(tmp_path):
    texts = OUTPUT, json.dumps(AS_JSON)
    for data in (each for text in texts for each in garbled(text.encode(), random.Random(0), 1000)):
        try:
            bench = read(tmp_path, data)
        except commlens.InputError:
            continue
        assert bench.results and all(0 < e.busbw_bytes_per_s < 1e40 for e in bench.results)
