"""Servers on real Gloo ranks: waiting for requests is neither a slowdown nor a hang."""

import time

import pytest
import torch
import torch.distributed as dist

import commlens
from commlens.monitor.monitor import Monitor
from commlens.views.diagnosis import check_text
from commlens.views.terminal import report_text
from support.hung_jobs import FOR_EVER_S, STUCK_S
from support.ranks import wait_until
from support.servers import DECODE_S, PREFILL_S, Server

pytestmark = pytest.mark.timed
GAPS_S = (0.1, 0.3, 0.05, 0.6, 0.1, 0.2, 0.08, 0.15)


@pytest.fixture
def report_of(run_job, tmp_path):
    def report_of(server):
        run_job(server, env={"COMMLENS_DIR": tmp_path})
        return commlens.load(tmp_path).report()

    return report_of


@pytest.mark.parametrize("marks", [False, True])
def test_a_healthy_server_is_idle_and_has_two_kinds_of_step(report_of, marks):
    report = report_of(Server(GAPS_S, marks_idle=marks, names_regions=marks))
    text = report_text(report)
    assert (report.slowdowns, report.findings) == ((), ()) and "no straggler" in text, text
    decode, prefill = report.step_kinds
    assert (decode.name, prefill.name) == (
        ("generation", "context") if marks else ("decode", "prefill")
    )
    assert (decode.p50_s, prefill.p50_s) == pytest.approx((DECODE_S, PREFILL_S), abs=0.008), text
    assert prefill.p99_s < 2 * PREFILL_S and 0 < decode.communication_share < 0.3, text
    steady = decode.count + prefill.count
    assert report.idle_s * steady == pytest.approx(sum(GAPS_S[1:]), rel=0.1), text
    assert sum(each.share for each in report.budget) == pytest.approx(1)


def test_a_rank_that_is_slow_only_in_prefill_is_that_kinds_straggler(report_of):
    decode, prefill = report_of(Server(GAPS_S, slow_prefill_s=0.04)).step_kinds
    assert (decode.straggler, prefill.straggler) == (None, 1)
    assert prefill.straggler_delay_s == pytest.approx(0.04, rel=0.2)


@pytest.mark.parametrize("earlier", [(), (0.05, 0.05, 0.05)], ids=["at first", "later"])
@pytest.mark.parametrize("marks", [False, True])
def test_a_long_wait_for_a_request_is_no_hang(start, tmp_path, marks, earlier):
    job = start(Server((*earlier, FOR_EVER_S), marks_idle=marks), size=2)
    wait_until(lambda: 0 in commlens.load(tmp_path).check(STUCK_S).idle_ranks)
    wait_until(lambda: commlens.load(tmp_path).check(STUCK_S).idle_s)
    monitor, until_s = Monitor(tmp_path, STUCK_S, share=1), time.monotonic() + 10 * STUCK_S * marks
    while True:
        assert job.findings() == monitor.look().findings == () and not monitor.is_overdue()
        if time.monotonic() > until_s:
            break
    assert " waiting for work." in check_text(commlens.load(tmp_path).check(STUCK_S))


@pytest.mark.parametrize(
    "stuck", [(0, "queue"), (1, "queue"), (0, "detokenize"), (1, "detokenize")]
)
@pytest.mark.parametrize("marks", [False, True])
def test_a_rank_that_is_stuck_in_a_request_is_found(start, marks, stuck):
    finding = start(Server((0.05,) * 4, marks_idle=marks, stuck=stuck), size=2).finding()
    assert (finding.kind, finding.ranks) == ("missing", stuck[:1])


def test_a_root_that_sleeps_where_it_did_before_earlier_rounds_is_idle(start, tmp_path):
    def program(rank):
        for gap_s in (0.1, 0.1, FOR_EVER_S):
            if rank == 0:
                time.sleep(gap_s)
            dist.broadcast_object_list(["request"])
            dist.all_reduce(torch.ones(4))

    job = start(program, size=2, warm_up=False)
    wait_until(lambda: commlens.load(tmp_path).check(STUCK_S).idle_ranks == (0,))
    assert job.findings() == ()


def test_a_root_that_is_slower_at_work_that_all_ranks_do_is_a_straggler(report_of):
    def job(rank):
        for _ in range(15):
            time.sleep(0.02 if rank else 0.06)
            dist.broadcast(torch.ones(4), 0)
            dist.all_reduce(torch.ones(4))

    report = report_of(job)
    assert ([each.rank for each in report.stragglers], report.idle_s) == ([0], 0)
