"""The verdict's way from the monitor of `commlens run` to a callback."""

import os

import pytest

from commlens.capture.verdict_board import VerdictBoard, make_board
from commlens.commands.verdict_poster import VerdictPoster
from commlens.monitor.monitor import Monitor
from support import cli
from support.simulator import Job, Slow, simulate, write


def posted(records):
    board = VerdictBoard(make_board("ab12"), "ab12-ff")
    monitor = Monitor(records, 10, share=1, analyses=False)
    poster = VerdictPoster(board, monitor)
    assert poster.look(thorough=False, suspended=False).status is None  # nobody has asked
    board.request()
    poster.look(thorough=False, suspended=False)
    return board


def test_a_straggler_is_posted_once_a_rank_asks(writers, tmp_path):
    write(simulated := simulate(Job(dp=4, steps=30, slow=(Slow(2, 0.05),))), writers, tmp_path)
    verdict = (board := posted(tmp_path)).verdict()
    assert verdict["straggler_rank"] == 2
    assert verdict["step_s"] == pytest.approx(simulated.step_s, rel=0.02)
    assert verdict["step_s"] - verdict["best_step_s"] == pytest.approx(0.05, rel=0.1)
    board.request()  # as the next attempt's rank does
    assert board.verdict() == {}


def test_an_all_clear_needs_every_rank(writers, tmp_path):
    write(simulate(Job(dp=4, steps=30)), writers, tmp_path)
    assert posted(tmp_path).verdict()["straggler_rank"] == -1
    next(tmp_path.glob("rank-3.*")).unlink()
    assert posted(tmp_path).verdict() == {}


def test_a_path_that_leads_to_another_file_is_left_alone(tmp_path):
    with (tmp_path / "checkpoint").open("w+") as file:
        others = make_board("cd34")
        for path in ("", f"/proc/{os.getpid()}/fd/{file.fileno()}", others):
            board = VerdictBoard(path, "ab12")
            board.post({"step_s": 1.0})
            assert (board.is_requested(), board.verdict()) == (False, {})
        assert (file.read(), VerdictBoard(others, "cd34").verdict()) == ("", {})


def test_the_callbacks_module_needs_no_framework():
    source = """
        import sys, commlens.integrations
        print({"lightning", "polars", "torch", "transformers"} & {*sys.modules})
    """
    assert cli.python(source).stdout == "set()\n"
