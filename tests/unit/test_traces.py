"""torch.profiler traces: made-up ones, above all of GPU jobs."""

import codecs
import gzip
import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import commlens
from commlens.readers.sources import read_tables
from support.traces import (
    BASE_NS,
    STEP_US,
    gloo_rows,
    launch,
    metadata,
    row,
    save,
    trace,
    training_rows,
)


def write_job(directory, steps=range(5, 10), name="rank{}.json", pid=1, **options):
    return [
        save(
            directory / name.format(rank),
            trace(training_rows(rank, steps, **options), rank, pid=pid),
        )
        for rank in range(2)
    ]


def events_of(directory, rows, *names, **options):
    return (
        commlens.load(save(directory / "t.json", trace(rows, **options)))
        .events.select(names)
        .rows()
    )


def assert_the_job(report, steps=5):
    [op] = report.ops
    assert (op.op, op.bytes, op.dtype, op.count) == ("all_reduce", 4 * 10**6, "float32", steps)
    assert (op.wait_s, op.transfer_s) == pytest.approx((0.015, 0.01), abs=1e-4)
    assert (report.steps.count, report.steps.source) == (steps, "profiler")
    assert report.steps.mean_s == pytest.approx(0.1, abs=1e-4)
    [straggler] = report.stragglers
    assert (straggler.rank, straggler.delay_s) == (1, pytest.approx(0.03 * steps, rel=0.01))


@pytest.mark.parametrize("old", [False, True])
def test_kernels_are_described_by_their_metadata_or_by_the_op_that_launched_them(tmp_path, old):
    write_job(tmp_path, old=old)
    run = commlens.load(tmp_path)
    assert_the_job(run.report())
    assert run.check().findings == () and len(run.report().warnings) == old
    assert run.events.select("timing", "algorithm", "protocol").unique().rows() == [
        ("kernel", "ring", "ll")
    ]


def test_gloos_rows_are_joined_to_their_calls_and_to_the_only_group(tmp_path):
    world = {"pg_name": "0", "pg_desc": "default_pg", "pg_size": 3}
    for rank in range(3):
        save(tmp_path / f"{rank}.json", trace(gloo_rows(rank, range(6)), rank, 3, groups=[world]))
    run = commlens.load(tmp_path)
    kinds = run.events.select("op", "backend", "group", "bytes", "async_op").unique().rows()
    assert kinds == [("all_reduce", "gloo", "default", 10**6, False)] and len(run.events) == 18
    first = run.events.row(0, named=True)
    assert (first["start_ns"] - BASE_NS, first["end_ns"] - BASE_NS) == (50 * 10**6, 90 * 10**6)
    assert [straggler.rank for straggler in run.report().stragglers] == [1]


def test_an_op_behind_another_was_ready_when_its_compute_had_ended(tmp_path):
    described = metadata("allreduce", 8, 8) | {"stream": 7}
    rows = launch(0, "ncclDevKernel_AllReduce", 100, 5000, 1, **described)
    rows += launch(10, "gemm", 200, 1000, 2, stream=3)
    rows += launch(20, "ncclDevKernel_AllReduce", 5101, 500, 3, **described)
    tables = read_tables([save(tmp_path / "t.json", trace(rows))])
    assert tables.launches["ready_ns"].to_list() == [None, BASE_NS + 1_200_000]


def test_phases_are_placed_where_the_gpu_came_to_them(tmp_path):
    """The host launches all of a step in its first 8 ms, and the GPU computes for 75."""

    def rows(rank):
        for step in range(5, 10):
            began, number = step * STEP_US, 10 * step
            yield row(f"ProfilerStep#{step}", "user_annotation", began, STEP_US - 1)
            loader = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
            yield row(loader, "user_annotation", began + 1, 5000)
            yield from launch(began + 5010, "forward", began + 5020, 20_000, number)
            yield row(
                "autograd::engine::evaluate_function: MmBackward0", "cpu_op", began + 6000, 99
            )
            yield from launch(began + 6010, "backward", began + 25_020, 45_000, number + 1)
            reduce = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(x)"
            described = metadata("allreduce", 10**6, 10**6) | {"stream": 7}
            yield from launch(began + 6500, reduce, began + 70_020, 19_970, number + 2, **described)
            yield row("Optimizer.step#SGD.step", "user_annotation", began + 7000, 99)
            yield from launch(began + 7010, "update", began + 89_990, 10_000, number + 3)

    for rank in range(2):
        save(tmp_path / f"{rank}.json", trace(rows(rank), rank))
    run = commlens.load(tmp_path)
    assert run.phases["phase"].to_list()[:4] == ["data", "forward", "backward", "optimizer"]
    parts = {each.part: each.time_s for each in run.report().budget if each.time_s > 1e-3}
    planted = {"data": 5, "forward": 20, "backward": 45, "optimizer": 10, "communication": 20}
    assert parts == pytest.approx({part: ms / 1000 for part, ms in planted.items()}, abs=1e-3)


def test_folders_strays_copies_time_bases_and_cycles(tmp_path):
    for rank, base_ns in enumerate([BASE_NS - 10**15, 0]):
        for cycle in (range(5, 8), range(50, 53)):
            document = trace(training_rows(rank, cycle), rank, base_ns=base_ns)
            path = save(tmp_path / f"node {1 - rank}/tb/{cycle[0]}.pt.trace.json.gz", document)
    shutil.copy(path, tmp_path / "copy")
    save(tmp_path / "config.json", {"lr": 0.1})
    (tmp_path / "model.pt").write_bytes(b"\x80\x02cos\nsystem\n")
    (tmp_path / "loop").symlink_to(tmp_path)
    report = commlens.load(tmp_path).report()
    assert_the_job(report, steps=6)
    assert report.warnings == ()


@pytest.mark.parametrize("pid", [1, 2], ids=["in a container", "with a new pid"])
def test_two_runs_in_one_folder_are_two_attempts(tmp_path, pid):
    write_job(tmp_path, slow_rank=0)
    for rank in range(2):
        later = trace(training_rows(rank, range(5, 10)), rank, pid=pid)
        save(tmp_path / f"again{rank}.json", later | {"baseTimeNanoseconds": BASE_NS + 10**12})
    report = commlens.load(tmp_path).report()
    assert_the_job(report)
    assert report.warnings[0].startswith("This is attempt 2 of 2")
    assert commlens.load(tmp_path, attempt=1).report().stragglers[0].rank == 0


def test_ranks_that_profiled_different_steps_are_compared_in_the_common_ones(tmp_path):
    for rank, steps in enumerate([range(3, 9), range(5, 12)]):
        save(tmp_path / f"{rank}.json", trace(training_rows(rank, steps), rank))
    run = commlens.load(tmp_path)
    assert run.report().stragglers[0].steps == (6, 7, 8)
    assert run.check().findings == ()


def test_the_rank_comes_from_the_name_if_the_content_lacks_it(tmp_path):
    for name in ("rank-3.json", "other.json"):
        save(tmp_path / name, list(training_rows(0, range(2))))
    run = commlens.load(tmp_path)
    assert run.events["rank"].to_list() == [3, 3]
    assert "other.json can't be used: it doesn't say which rank" in run.warnings[0]


@pytest.mark.parametrize("ending", ["...]", "..., 254]"])
def test_cut_lists_of_ranks_and_splits(tmp_path, ending):
    ranks = f"[{', '.join(map(str, range(0, 58, 2)))}, {ending}"
    splits = {"In split size": f"[{'1, ' * 29}{ending}", "Out split size": "[]"}
    uneven = metadata("all_to_allv", 300, 128, ranks, 128, "5", **splits)
    rows = launch(0, "ncclDevKernel_SendRecv(x)", 10, 10, 1, **uneven)
    rows += [row("c10d::send", "cpu_op", 100, 50, **{"Concrete Inputs": ["", "", "100", "0"]})]
    rows += launch(
        110, "ncclDevKernel_SendRecv(x)", 200, 10, 2, **metadata("send", 8, 8, ranks, 128, "5")
    )
    names = ["op", "bytes", "group_size", "input_splits", "peer"]
    assert events_of(tmp_path, rows, *names, size=256) == [
        ("all_to_all", 1200, 128, [], None),
        ("send", 32, 128, None, 200),
    ]
    flows = {(f.sender, f.receiver): f.bytes for f in commlens.load(tmp_path).report().traffic}
    assert flows == {(0, 200): 32} | {(rank, 0): 4 for rank in range(2, 256, 2)}


def test_a_batch_shares_its_kernel_and_an_op_without_one_is_a_launch(tmp_path):
    rows = [
        row("record_param_comms", "cpu_op", 0, 5, **metadata("send", 8, 8, **{"Dst Rank": 1})),
        row("record_param_comms", "cpu_op", 10, 5, **metadata("recv", 4, 4, **{"Src Rank": 1})),
        row("nccl:coalesced", "user_annotation", 20, 10),
        *launch(22, "ncclDevKernel_SendRecv(x)", 50, 30, 1),
        row("record_param_comms", "cpu_op", 40, 5, **metadata("wait", 0, 0)),
        row("record_param_comms", "cpu_op", 90, 5, **metadata("_allgather_base", 4, 8)),
    ]
    assert events_of(tmp_path, rows, "op", "peer", "bytes", "end_ns") == [
        ("send", 1, 32, BASE_NS + 80_000),
        ("recv", 1, 16, BASE_NS + 80_000),
        ("all_gather", None, 32, None),
    ]


def test_our_row_and_the_stock_rows_inside_it_are_one_event(tmp_path):
    ours = {"op": "all_reduce", "backend": "nccl", "origin": "c10d", "launch_ns": 77, "seq": 9}
    ours |= {"bytes": 4 * 10**6, "status": "ok", "timing": "launch", "end_ns": "", "site": "a.py:1"}
    rows = [*training_rows(0, [0]), row("commlens::nccl:all_reduce", "cpu_op", 45_005, 90, **ours)]
    assert events_of(tmp_path, rows, "seq", "site", "timing", "end_ns") == [
        (9, "a.py:1", "kernel", BASE_NS + 90_010_000)
    ]


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 60), st.integers(1, 20)), max_size=12))
def test_the_hidden_share_is_that_of_the_instants_at_which_both_run(kernels):
    kernels = [(True, 0, 1), (False, 5, 1), *kernels]
    rows = [
        row("ncclKernel_AllReduce" if comm else "gemm", "kernel", *times)
        for comm, *times in kernels
    ]
    busy = [
        {
            at
            for kind, start, length in kernels
            if kind == comm
            for at in range(start, start + length)
        }
        for comm in (True, False)
    ]
    with tempfile.TemporaryDirectory() as directory:
        report = commlens.load(save(Path(directory, "t.json"), trace(rows))).report()
    assert report.hidden_share == pytest.approx(len(busy[0] & busy[1]) / len(busy[0]))


@pytest.mark.parametrize(
    "resave",
    [
        lambda document: json.dumps(document, separators=(",", ":"), sort_keys=True).encode(),
        lambda document: (
            codecs.BOM_UTF8 + json.dumps(document, indent=2).replace("\n", "\r\n").encode()
        ),
        lambda document: gzip.compress(json.dumps(document | {"more": [{}, {}]}).encode(), 1),
    ],
    ids=["sorted and tight", "from Windows", "gzipped"],
)
def test_a_trace_is_read_whole_wherever_its_chunks_end(tmp_path, resave):
    for rank in range(2):
        rows = list(training_rows(rank, range(5), fillers=600))
        for each in rows[::3]:
            each["args"]["stack"] = [{"text": "}, {"}, {}, {}]
        (tmp_path / f"{rank}.json").write_bytes(resave(trace(rows, rank)))
    assert_the_job(commlens.load(tmp_path).report())


def test_a_gpu_that_is_late_for_an_op_launched_in_time_is_the_cause(tmp_path):
    write_job(tmp_path)
    [cause] = commlens.load(tmp_path).report().slowdowns[0].causes
    assert (cause.cause, cause.share, cause.site) == ("device", pytest.approx(1, abs=0.05), None)


@pytest.mark.parametrize(
    ("kernel", "backend", "op"),
    [
        ("void vllm::cross_device_reduce_1stage<half, 8>(x)", "vllm", "all_reduce"),
        ("void sglang::cross_device_reduce_2stage<half, 8>(x)", "sglang", "all_reduce"),
        ("void (anonymous namespace)::two_shot_all_reduce_kernel<f>(x)", "symm_mem", "all_reduce"),
        ("void deep_ep::internode_ll::dispatch<true, 7168>(x)", "deep_ep", "all_to_all"),
        ("void dpsk::ep::internode::combine<false, 4>(x)", "deep_ep", "all_to_all"),
        ("rccl_main_kernel(x)", "nccl", "unknown"),
    ],
)
def test_communication_outside_nccl_is_counted_and_timed(tmp_path, kernel, backend, op):
    rows = launch(0, kernel, 10, 30, 1) + launch(5, "triton_poi_fused_all_reduce_0", 50, 5, 2)
    names = "backend", "op", "end_ns"
    assert events_of(tmp_path, rows, *names) == [(backend, op, BASE_NS + 40_000)]


def test_what_is_left_out_is_counted(tmp_path):
    rows = [*training_rows(0, range(2)), *launch(7, "acme_allreduce_v2(x)", 10, 5, 99)]
    rows.append(row("ncclDevKernel_AllReduce(x)", "kernel", 0, 1))
    document = trace(rows)
    document["traceEvents"][-1]["ts"] = "soon"
    warnings = "\n".join(commlens.load(save(tmp_path / "t.json", document)).warnings)
    assert "1 row left out" in warnings and "may be communication, by the name: acme" in warnings


def test_times_written_as_text_are_read(tmp_path):
    for rank in range(2):
        document = trace(training_rows(rank, range(5)), rank)
        for each in document["traceEvents"]:
            each["ts"] = str(each["ts"])
        save(tmp_path / f"{rank}.json", document)
    assert_the_job(commlens.load(tmp_path).report())


@pytest.mark.parametrize("alike", [True, False])
def test_kernels_without_a_group_are_matched_by_order_if_that_is_safe(tmp_path, alike):
    groups = [{"pg_name": str(name), "pg_size": size} for name, size in enumerate([4, 2])]
    for rank in range(4):
        rows = list(training_rows(rank, range(5), old=True, size=4))
        if rank and not alike:
            rows += launch(96_000, "ncclKernel_Broadcast(x)", 96_010, 5, 999, stream=7)
        save(tmp_path / f"{rank}.json", trace(rows, rank, 4, groups=groups))
    report = commlens.load(tmp_path).report()
    assert any("matched across ranks by their order" in each for each in report.warnings) == alike
    assert [each.rank for each in report.stragglers] == [1] * alike


def test_a_gpu_that_idles_before_an_op_was_waiting_for_its_host(tmp_path):
    for rank in range(2):
        rows = list(training_rows(rank, range(5)))
        for each in rows if rank else ():
            if each["name"] == "gemm":
                each["dur"] = 50_000
            elif 45_000 <= each["ts"] % 100_000 < 46_000:
                each["ts"] += 34_950
        save(tmp_path / f"{rank}.json", trace(rows, rank))
    [cause] = commlens.load(tmp_path).report().slowdowns[0].causes
    assert cause.cause == "code" and "waiting for its host" in cause.text


def test_a_kernel_from_before_the_profile_is_set_apart(tmp_path):
    rows = [*launch(0, "gemm", 10, 5, 8), *launch(5, "ncclKernel_AllGather", 50, 5, 9)]
    rows.append(row("ncclKernel_AllReduce", "kernel", 1, 5, correlation=3))
    run = commlens.load(save(tmp_path / "t.json", trace(rows)))
    assert run.events["op"].to_list() == ["all_gather"]
    assert run.warnings[0].startswith("1 communication kernel launched before the profile began")


def test_a_librarys_kernel_has_the_size_of_the_op_that_launched_it(tmp_path):
    tie = {"External id": 4}
    shapes = {"Input Dims": [[8, 128], []], "Input type": ["c10::BFloat16", ""]}
    rows = [row("symm_mem::multimem_all_reduce_", "cpu_op", 0, 9, **tie, **shapes)]
    rows += launch(2, "multimem_all_reduce_kernel<c10::BFloat16, 16>(x)", 10, 5, 1, **tie)
    assert events_of(tmp_path, rows, "backend", "dtype", "bytes") == [
        ("symm_mem", "bfloat16", 2048)
    ]


def test_diff_shows_that_more_is_overlapped(tmp_path):
    def load(overlap_us):
        rows = list(training_rows(0, range(5)))
        for each in rows:
            each["dur"] += overlap_us * (each["name"] == "gemm")
        return commlens.load(save(tmp_path / f"{overlap_us}.json", trace(rows)))

    diff = load(0).diff(load(10_000))
    assert (diff.hidden_share.before, diff.hidden_share.after) == pytest.approx((0, 0.25))
    assert (diff.exposed_s.before, diff.exposed_s.after) == pytest.approx((0.04, 0.03))


def test_a_retyped_category_is_known_and_a_bad_start_is_named(tmp_path):
    rows = [row("ncclKernel_AllReduce", " KERNEL", 1, 5)]
    assert events_of(tmp_path, rows, "op") == [("all_reduce",)]
    (path := tmp_path / "pasted.json").write_text(f"// rank 0\n{json.dumps(trace(rows))}")
    with pytest.raises(commlens.InputError, match="its JSON is bad"):
        commlens.load(path)
