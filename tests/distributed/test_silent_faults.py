"""Faults with which a job exits 0, and their healthy twins, on Gloo."""

import pytest

from support.backends import BACKENDS
from support.silent_jobs import SILENT, assert_is_right, check_of


@pytest.mark.parametrize("name", SILENT)
def test_only_a_job_with_a_fault_has_a_finding(hook_built, tmp_path, name):
    assert_is_right(SILENT[name], check_of(SILENT[name], BACKENDS["gloo"], tmp_path))
