"""A rank that exits by an exception is reported with it, however it was started."""

import sys
import textwrap

import pytest

import commlens
from commlens.views.diagnosis import check_text
from support import cli

JOB = """\
import multiprocessing, os, sys
import torch, torch.distributed as dist, torch.multiprocessing
import commlens

def decode(rank, step):
    if (rank, step) == (1, 3):
        return {}["a secret"]  # raises

def train(rank):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    for step in range(6):
        decode(rank, step)
        dist.all_reduce(torch.ones(1))

def handled(leave):
    def run(rank):
        try:
            train(rank)
        except KeyError:
            leave(3)
    return run

def forked(target):
    if os.fork() == 0:
        target(0)
        sys.exit()
"""
ENDINGS = {
    "uncaught": "forked(train); train(1)",
    "sys.exit": "forked(train); handled(sys.exit)(1)",
    "os._exit": "forked(train); handled(os._exit)(1)",
    "multiprocessing": """
        forked(train)
        multiprocessing.get_context("fork").Process(target=train, args=(1,)).start()
    """,
    "torch.multiprocessing": "torch.multiprocessing.start_processes(train, nprocs=2, "
    "start_method='fork')",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_exception_is_named_with_its_line_and_without_its_message(hook_built, tmp_path, ending):
    source = f"{JOB}\n{textwrap.dedent(ENDINGS[ending])}\n"
    (tmp_path / "job.py").write_text(source)
    records = tmp_path / "records"
    cli.run(sys.executable, "job.py", env={"COMMLENS_DIR": records}, cwd=tmp_path, status=None)
    check = commlens.load(records).check()
    [finding] = check.findings
    assert finding.ranks == (1,), check_text(check)
    assert (finding.exception.type, finding.exception.function) == ("KeyError", "decode")
    assert cli.source_of(finding.exception.site).endswith("# raises")
    assert check.to_dict()["findings"][0]["exception"]["type"] == "KeyError"
    assert finding.message.startswith(
        "Rank 1 was ended by a KeyError, raised in decode at job.py:7."
    )
    assert not any(b"a secret" in path.read_bytes() for path in records.iterdir())
