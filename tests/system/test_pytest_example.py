"""The example of a user's own test passes on its job, and says what is wrong with a faulty one."""

import sys

import pytest

from support import cli

pytestmark = pytest.mark.usefixtures("hook_built")

EDITS = {
    "none": ("range(5)", "range(5)", ["1 passed"]),
    "a batch fewer": (
        "range(5)",
        "range(5 - dist.get_rank())",
        ["E       AssertionError: Rank 1 ", "all_reduce", "test_training.py:", "1 failed"],
    ),
    "an op more": (
        "optimizer.zero_grad()",
        "optimizer.zero_grad(), dist.barrier()",
        ["E       AssertionError: step 3 has these ops: [('barrier', ", "1 failed"],
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_pytest_judges_the_job(tmp_path, edit):
    old, new, said = EDITS[edit]
    source = (cli.ROOT / "examples/test_training.py").read_text()
    assert source.count(old) == 1
    (tmp_path / "test_training.py").write_text(source.replace(old, new))
    command = sys.executable, "-m", "pytest", "--show-capture=no", f"--basetemp={tmp_path / 'tmp'}"
    env = {"PET_LOCAL_ADDR": "127.0.0.1"}
    done = cli.run(*command, cwd=tmp_path, env=env, status=int(old != new))
    assert all(each in done.stdout for each in said), done.stdout
