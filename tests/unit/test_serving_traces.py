"""The traces of inference engines: their own kernels, and their marks for steps."""

import pytest

import commlens
from commlens.readers.traces.kernels import kind_of, looks_like_communication
from commlens.readers.traces.marks import kind_of_pass
from commlens.views.terminal import report_text
from support.served_traces import LAYERS, RANKS, SGLANG, VLLM, rows_by_rank, write
from support.traces import launch, row, save, trace, training_rows

REQUESTS = ["prefill", *["decode"] * 8, 300_000] * 3
# Each kind's steps, their length, and the share of that in all-reduces.
KINDS = {"decode": (24, 0.003, 0.4), "prefill": (3, 0.048, 0.25)}


def assert_the_kinds(report):
    assert [each.name for each in report.step_kinds] == list(KINDS)
    for each in report.step_kinds:
        figures = each.count, each.p99_s, each.communication_share
        assert figures == pytest.approx(KINDS[each.name], rel=0.01)


@pytest.mark.parametrize("marks", [SGLANG, VLLM], ids=["SGLang", "vLLM"])
def test_steps_have_their_kinds_and_the_gpus_times_without_idle_time(tmp_path, marks):
    report = commlens.load(write(tmp_path, rows_by_rank(REQUESTS, marks))).report()
    assert_the_kinds(report)
    [op] = report.ops
    assert (op.op, op.backend, op.count, op.group_size) == ("all_reduce", "sglang", 27 * LAYERS, 4)
    exposed_s = sum(count * step_s * share for count, step_s, share in KINDS.values()) / 27
    assert report.steps.exposed_s == pytest.approx(exposed_s, rel=0.01)
    assert report.hidden_share == pytest.approx(0, abs=1e-5)  # times are rounded to nanoseconds
    assert (report.steps.warmup, report.steps.slower_from) == (0, None)
    assert [each.kind for each in report.slowdowns] == ["communication"]
    assert report.doubt is None and not report.stragglers


def test_a_trace_for_each_stage_is_one_run(tmp_path):
    write(tmp_path, rows_by_rank(["prefill"] * 3), "-EXTEND")
    write(tmp_path, rows_by_rank(["decode"] * 24, from_us=9 * 10**6), "-DECODE")
    report = commlens.load(tmp_path).report()
    assert_the_kinds(report)
    assert report.ops[0].wait_s is not None


def test_a_slow_gpu_is_named_with_its_whole_delay(tmp_path):
    report = commlens.load(write(tmp_path, rows_by_rank(["prefill"] * 8, slow_rank=2))).report()
    assert [each.rank for each in report.stragglers] == [2]
    assert report.step_kinds[0].straggler_delay_s == pytest.approx(0.018, rel=0.02)


def test_waits_of_microseconds_are_told_from_transfer(tmp_path):
    [op] = commlens.load(write(tmp_path, rows_by_rank(["decode"] * 8, slow_rank=2))).report().ops
    assert (op.transfer_s, op.wait_s) == pytest.approx((200e-6, 150e-6 * 3 / 4), rel=0.02)


def test_a_rank_whose_profile_began_a_step_later_is_compared_in_the_others(tmp_path):
    by_rank = rows_by_rank(REQUESTS)
    by_rank[1] = by_rank[1][1 + 4 * LAYERS :]
    report = commlens.load(write(tmp_path, by_rank)).report()
    assert [each.count for each in report.step_kinds] == [24, 3]
    assert report.unused == {"unnumbered": (RANKS - 1) * LAYERS} and not report.stragglers


def test_one_ranks_trace_says_first_that_the_others_are_missing(tmp_path):
    path = min(write(tmp_path, rows_by_rank(REQUESTS)).iterdir())
    report = commlens.load(path).report()
    assert report_text(report).startswith("This is only rank 0 of 4: the other ranks are missing")
    assert_the_kinds(report)


def test_without_distributed_info_the_name_tells_the_rank(tmp_path):
    for rank, rows in enumerate(rows_by_rank(REQUESTS)):
        path = save(tmp_path / f"17.5-TP-{rank}.trace.json", {"traceEvents": rows})
    assert commlens.load(tmp_path).report().ranks == tuple(range(RANKS))
    assert commlens.load(path).warnings[0].startswith("This is one rank's trace")


def test_a_merged_trace_is_not_taken_for_one_ranks(tmp_path):
    by_rank = rows_by_rank(["decode"])
    rows = [each | {"pid": f"[TP0{rank}] 1"} for rank, own in enumerate(by_rank) for each in own]
    with pytest.raises(commlens.InputError, match="merge of all ranks"):
        commlens.load(save(tmp_path / "merged-17.5.trace.json", {"traceEvents": rows}))


@pytest.mark.parametrize("kernel", ["rms_norm", "acme_allreduce"])
def test_a_kernel_that_looks_like_communication_withholds_the_all_clear(tmp_path, kernel):
    for rank in range(2):
        rows = [*training_rows(rank, range(5), slow_rank=None), *launch(7, kernel, 20, 5, 99)]
        for each in rows:  # so that communication is a small part of the step
            each["dur"] = 500 if each["name"].startswith("ncclDev") else each["dur"]
        save(tmp_path / f"{rank}.json", trace(rows, rank))
    report = commlens.load(tmp_path).report()
    assert ("There is no straggler" in report_text(report)) == (kernel == "rms_norm")
    assert kernel == "rms_norm" or kernel in report.doubt


@pytest.mark.parametrize(("stream", "hidden_us"), [(7, 0), (8, 70)])
def test_only_a_kernel_of_another_stream_hides_communication(tmp_path, stream, hidden_us):
    rows = launch(0, "gemm", 100, 130, 1, stream=stream) + launch(
        9, "norm", 260, 60, 3, stream=stream
    )
    rows += launch(5, "all_reduce_two_shot_kernel", 200, 100, 2, stream=7)
    events = commlens.load(save(tmp_path / "t.json", trace(rows))).events
    assert events["hidden_ns"].to_list() == [hidden_us * 1000]


def test_the_ops_of_an_unknown_backend_are_counted_or_warned_of(tmp_path):
    def load(name):
        rows = [row("c10d::allreduce_", "cpu_op", 10, 20), row(name, "user_annotation", 15, 5)]
        return commlens.load(save(tmp_path / "t.json", trace(rows)))

    run = load("hccl:all_reduce")
    assert run.events["op", "backend", "device"].rows() == [("all_reduce", "hccl", None)]
    assert "1 op ran on hccl, whose kernels commlens doesn't know" in run.warnings
    assert "1 call of torch.distributed left out" in load("toy:all_reduce").warnings[0]


def test_what_the_engines_names_mean():
    marks = {
        "step[MIXED bs=2 c=1 g=1]": "mixed",
        "step[TARGET_VERIFY bs=8]": "target_verify",
        "execute_context_1(888_788544)_generation_3(3)": "mixed",
        "execute_new_0_cached_12": "decode",
        "execute_context_0(0)_generation_0(0)": None,
        "execute_model": None,
        "step[3]": None,
    }
    assert {name: kind_of_pass(name) for name in marks} == marks
    for name in (
        "void sglang::all_reduce_1shot_push_kernel<Impl, bf16, 8u, true>(x)",
        "void (anonymous namespace)::all_reduce_kernel<AllReducePullImpl<bf16, 4u>, 2>(x)",
        "_ZN12_GLOBAL__N_126all_reduce_two_shot_kernelI13__nv_bfloat16Lj4ELb1EEEv",
    ):
        assert kind_of(name) == ("sglang", "all_reduce")
    for name in ("void sglang::act_and_mul_kernel<bf16>(x)", "moe_sum_reduce_kernel"):
        assert not kind_of(name) and not looks_like_communication(name)
