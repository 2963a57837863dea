"""The budget of `top` and of the Prometheus metrics, for a real server on Gloo."""

import re

import pytest

import commlens
from commlens.monitor.monitor import Monitor
from commlens.monitor.status import RECENT_STEPS
from commlens.views.live import screen_text
from commlens.views.metrics import Metrics
from support.servers import Server


@pytest.mark.smoke
def test_top_and_prometheus_have_a_servers_idle_time_as_the_report_does(record):
    records = record(Server((0.2, 0.2, 0.2, 0.2), marks_idle=True))
    look, series = Monitor(records, 10, share=1).look(thorough=True), Metrics()
    series.update(look)
    [budget] = (each for each in series.collect() if each.name == "commlens_step_budget_seconds")
    [idle_s] = (each.value for each in budget.samples if each.labels["part"] == "idle")
    report = (run := commlens.load(records)).report(last=RECENT_STEPS)
    assert idle_s == pytest.approx(report.idle_s) and idle_s > 0.01
    assert sum(each.value for each in budget.samples) == pytest.approx(report.steps.mean_s)
    assert re.search(r"Without idle time, .*\nPer step: .*, idle ", screen_text(look, 200, 40))
    assert run.steps["idle_s"].max() > 0.1
