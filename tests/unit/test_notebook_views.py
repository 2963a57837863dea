"""The frame by step and rank, and how results show themselves."""

import html
import re

import polars as pl
import pytest
from IPython.core.formatters import DisplayFormatter

import commlens
from commlens.views.terminal import report_text
from support.nasty import NASTY, write_nasty
from support.simulator import Job, Slow, simulate, write

PARTS = ["data_s", "forward_s", "backward_s", "optimizer_s", "other_s"]
PARTS += ["exposed_communication_s", "idle_s"]


def test_the_frame_shows_who_was_slow_in_which_step(writers, tmp_path):
    job = Job(dp=4, steps=200, max_offset_s=100, ranks_per_host=2, slow=(Slow(2, 0.05, (7, 150)),))
    write(simulate(job), writers, tmp_path)
    run = commlens.load(tmp_path)
    steps = run.steps
    assert steps.select("step", "rank").rows() == [(s, r) for s in range(1, 200) for r in range(4)]
    assert steps.select(pl.sum_horizontal(PARTS))[:, 0].to_list() == pytest.approx(
        [*steps["step_s"]]
    )
    mean_s = steps.filter(~pl.col("warmup"))["step_s"].mean()
    assert mean_s == pytest.approx(run.report().steps.mean_s, rel=0.001)
    slow = steps.filter(pl.col("other_s") > pl.col("other_s").median() + 0.04)
    assert slow.select("step", "rank", "host").rows() == [(7, 2, "host-1"), (150, 2, "host-1")]
    waiting = steps.filter(pl.col("waiting_s") > 0.04)
    assert waiting.select("step", "rank").rows() == [(s, r) for s in (7, 150) for r in (0, 1, 3)]
    in_windows = commlens.load(tmp_path, window=1000).steps
    # Each window aligns the hosts' clocks by itself.
    assert (in_windows["step_s"] - steps["step_s"]).abs().max() < 1e-4
    assert steps["forward_s"].null_count() == len(steps)  # this job has no phases on record


def test_without_its_peers_a_ranks_waiting_is_unknown(writers, tmp_path):
    write(simulate(Job(dp=2, steps=10)), writers, tmp_path)
    steps = commlens.load(next(tmp_path.glob("rank-0.*"))).steps
    assert steps["waiting_s"].null_count() == len(steps) == 9
    assert steps["exposed_communication_s"].min() > 0


def test_a_run_without_steps_has_an_empty_frame(writers, tmp_path):
    with writers.open(tmp_path) as writer:
        writer.run(seq=1)
    steps = commlens.load(tmp_path).steps
    assert (len(steps), set(PARTS) < set(steps.columns)) == (0, True)


def test_a_report_shows_all_of_its_text_with_bars_for_its_budget(writers, tmp_path):
    write(simulate(Job(pp=2, dp=2, microbatches=2, steps=20)), writers, tmp_path)
    report = commlens.load(tmp_path).report()
    shown, _ = DisplayFormatter().format(report)
    paragraphs = report_text(report).split("\n\n")
    assert shown["text/plain"] == report_text(report)
    missing = [each for each in paragraphs if html.escape(each) not in shown["text/html"]]
    assert missing == [paragraphs[1]]
    assert shown["text/html"].count("<tr>") == len(paragraphs[1].splitlines())


def test_a_jobs_own_names_stay_text(writers, tmp_path):
    write_nasty(writers, tmp_path)
    run = commlens.load(tmp_path)
    assert html.escape(NASTY[3][:12]) in run.report()._repr_html_()
    for result in (run, run.report(), run.check(), run.diff(run), run.page()):
        shown, _ = DisplayFormatter().format(result)
        tags = {*re.findall(r"<(\w+)", shown["text/html"])}
        assert tags <= {"div", "p", "strong", "pre", "table", "tr", "td", "iframe"}
        assert "\x1b" not in shown["text/plain"] and len(shown["text/plain"]) < 10_000
