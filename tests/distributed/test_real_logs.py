"""`check` on what torchrun printed of real Gloo jobs that failed."""

import pytest

import commlens
from support import cli

JOB = """
    import datetime, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    odd = dist.get_rank() == 1
    if odd and sys.argv[1] == "absent":
        time.sleep(60)
    dist.all_reduce(torch.ones(3000 if odd else 30), group=group)
"""
KILLED_IN_TURN = """
    import os, signal, time
    if os.environ["RANK"] == os.environ["TORCHELASTIC_RESTART_COUNT"]:
        time.sleep(1)  # a log's times are read to the second
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(60)
"""
FAILS_TWICE = """
    import os, sys, time
    rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    if rank == attempt != "2":
        time.sleep(1)
        sys.exit(f"[rank{rank}]: ValueError: no labels")  # as torch's excepthook has it
    time.sleep(60 * (attempt != "2"))
"""


@pytest.mark.timed
@pytest.mark.parametrize("fault", [pytest.param("absent", marks=pytest.mark.smoke), "size"])
def test_a_failed_job_that_left_only_its_log(tmp_path, fault):
    script = cli.write_script(tmp_path / "train.py", JOB)
    launch = [*cli.TORCHRUN, "--nproc-per-node=3", "--monitor-interval=1", script, fault]
    done = cli.run(*launch, status=1)
    (log := tmp_path / "job.log").write_text(done.stdout + done.stderr)
    finding = commlens.load(log).check().findings[0]
    if fault == "absent":
        assert (finding.kind, finding.ranks, finding.op) == ("missing", (1,), "all_reduce")
        assert finding.site == f"{script}:8"
    else:
        assert (finding.kind, finding.field) == ("mismatch", "shape")


def test_of_the_attempts_that_torchrun_made_only_the_last_counts(tmp_path):
    script = cli.write_script(tmp_path / "train.py", KILLED_IN_TURN)
    done = cli.run(*cli.TORCHRUN, "--nproc-per-node=3", "--max-restarts=2", script, status=1)
    (log := tmp_path / "job.log").write_text(done.stderr)
    result = commlens.load(log).check()
    assert [(each.kind, each.ranks) for each in result.findings] == [("dead", (2,))]
    assert "several runs" in result.warnings[0]


def test_of_a_job_that_finished_after_restarts_the_last_failure_counts(tmp_path):
    script = cli.write_script(tmp_path / "train.py", FAILS_TWICE)
    options = "--nproc-per-node=3", "--max-restarts=5", f"--log-dir={tmp_path / 'ranks'}", "--tee=2"
    (log := tmp_path / "job.log").write_text(cli.run(*cli.TORCHRUN, *options, script).stderr)
    for path in log, tmp_path / "ranks":
        result = commlens.load(path).check()
        assert [(each.kind, each.ranks) for each in result.findings] == [("failed", (1,))]
        assert any("several runs" in each for each in result.warnings)
