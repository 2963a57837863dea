"""`check` on the log and the dumps that the installed torch writes, beside the recorded ones."""

import torch
import torch.distributed as dist

import commlens
from support import emulator, failing_jobs
from support.ranks import wait_until


def test_the_log_of_a_rank_that_never_came(emulated, tmp_path):
    failing_jobs.record("nccl2", "absent", folder := tmp_path / "job")
    [finding] = commlens.load(folder / "job.log").check().findings
    assert (finding.kind, finding.ranks, finding.group) == ("missing", (), "default")
    assert 2 in finding.suspects and finding.waiting


def test_the_dump_of_uneven_collectives_is_healthy(emulated, tmp_path):
    def job():
        dist.all_gather([emulator.ones(2), emulator.ones(3)], emulator.ones(2))
        dist.reduce_scatter(emulator.ones(2), [emulator.ones(2), emulator.ones(3)])
        dump = torch._C._distributed_c10d._dump_nccl_trace_json
        wait_until(lambda: dump().count(b'"completed"') == 2)
        return dump()

    data = emulator.run_alone(job, env={"TORCH_FR_BUFFER_SIZE": 100})
    for rank in range(2):
        (tmp_path / f"dump_{rank}").write_bytes(data)
    run = commlens.load(tmp_path)
    events = run.events.filter(rank=0).select("op", "bytes", "status").rows()
    assert events == [("all_gather", 20, "ok"), ("reduce_scatter", 20, "ok")]
    assert not run.check().findings
