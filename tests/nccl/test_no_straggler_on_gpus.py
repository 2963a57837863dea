"""Budgets, slowness that all ranks share, and advice, on the emulated GPU."""

import pytest

from support.no_straggler import *  # noqa: F403
from support.no_straggler import check_advice, rows_for

pytestmark = pytest.mark.timed


@pytest.fixture
def device(emulated):
    return "cuda"


@pytest.mark.parametrize("name", rows_for("cuda"))
def test_the_advice_names_the_switch(planned, device, name):
    check_advice(planned, device, name)
