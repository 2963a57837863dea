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
