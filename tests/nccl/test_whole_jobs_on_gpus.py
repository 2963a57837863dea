"""A server's idle time and a run's history, on the emulated GPU."""

import pytest
import torch

import commlens
from commlens.views.terminal import report_text
from support.gpu_training import start_on_gpus
from support.planned_jobs import compute
from support.ranks import wait_until
from support.servers import DECODE_S, PREFILL_S, Server

pytestmark = [pytest.mark.timed, pytest.mark.usefixtures("emulated")]


def on_the_gpu(server):
    def program(rank):
        device = torch.device("cuda", torch.cuda.current_device())
        server(rank, device, lambda seconds: compute(seconds, device))
        torch.cuda.synchronize()

    return program


@pytest.mark.parametrize("marks", [False, True])
def test_a_server_is_idle_between_its_requests(tmp_path, marks):
    gaps_s = (0.1, 0.3, 0.1, 0.5, 0.1, 0.2)
    with start_on_gpus(on_the_gpu(Server(gaps_s, marks)), tmp_path, 2) as (_, results):
        results()
    report = commlens.load(tmp_path).report()
    text = report_text(report)
    assert (report.slowdowns, report.findings) == ((), ()), text
    medians_s = {each.name: each.p50_s for each in report.step_kinds}
    assert medians_s == pytest.approx({"decode": DECODE_S, "prefill": PREFILL_S}, abs=0.008), text


@pytest.mark.parametrize("stuck", [None, (1, "queue")])
def test_an_idle_server_has_no_finding_and_a_stuck_one_has(tmp_path, stuck):
    server = Server((0.1, 0.1, 0.1, 0.1 if stuck else 600), stuck=stuck)
    with start_on_gpus(on_the_gpu(server), tmp_path, 2) as (processes, _):
        wait_until(lambda: len(list(tmp_path.glob("*.commlens"))) == 2)
        wait_until(lambda: len(commlens.load(tmp_path).events) > 36)
        wait_until(lambda: commlens.load(tmp_path).check(1).idle_s)
        check = commlens.load(tmp_path).check(0.5)
        for process in processes:
            process.kill()
    assert [each.ranks for each in check.findings] == [(1,)] * bool(stuck)
    assert check.idle_ranks == (() if stuck else (0,))


def test_a_slow_gpu_is_an_incident_once_its_events_are_gone(tmp_path):
    def program(rank):
        device = torch.device("cuda", torch.cuda.current_device())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(device))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(500):
            compute(0.055 if rank == 1 and 30 <= step < 70 else 0.005, device)
            loss = model(torch.ones(2, 4, device=device)).sum()
            loss.backward()
            optimizer.step()
            loss.item()

    with start_on_gpus(program, tmp_path, 2, COMMLENS_BUFFER_MB=0.125) as (_, results):
        results()
    history = commlens.load(tmp_path).report().history
    incident = history.incidents[0]
    assert (incident.ranks, history.first_full_step > 100) == ((1,), True)
    assert incident.lost_s == pytest.approx(2, rel=0.1)
