"""One real Gloo job, read from our record and from what torch's own tools write."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.profiler import profile, schedule, tensorboard_trace_handler

import commlens
from support.ranks import wait_until

pytestmark = pytest.mark.timed

STEPS, DELAY_S = 6, 0.1


def step(rank, model):
    time.sleep(0.02 + DELAY_S * (rank == 1))
    model(torch.ones(2, 64)).sum().backward()
    tensor = torch.ones(6)
    dist.broadcast(tensor, 2)
    dist.all_gather([torch.ones(6) for _ in range(3)], tensor)
    dist.reduce_scatter_tensor(torch.ones(2), tensor)
    dist.all_to_all_single(torch.ones(3 * rank + 3), tensor, [rank + 1] * 3, [1, 2, 3])
    dist.gather(tensor, [torch.ones(6) for _ in range(3)] if rank == 0 else None)
    if rank != 1:
        (dist.recv if rank else dist.send)(tensor, 2 - rank, tag=5)
    dist.barrier()


@pytest.mark.smoke
@pytest.mark.parametrize("rows", ["stock", "ours", "ours without shapes"])
def test_a_trace_gives_the_records_sizes_and_straggler(run_job, tmp_path, rows):
    def job(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
        for _ in range(2):
            step(rank, model)
        cycles = schedule(wait=0, warmup=1, active=STEPS // 2, repeat=2)
        handler = tensorboard_trace_handler(tmp_path / "traces", use_gzip=bool(rank))
        options = {"schedule": cycles, "on_trace_ready": handler}
        with profile(record_shapes="without" not in rows, **options) as profiler:
            for number in range(STEPS + 2):
                with commlens.region("active" if number % 4 else "warm-up"):
                    step(rank, model)
                profiler.step()

    records = {"COMMLENS_DIR": tmp_path / "records"}
    run_job(job, 3, records)
    if rows == "stock":
        (tmp_path / "traces").rename(tmp_path / "with ours")
        run_job(job, 3, {"COMMLENS_DISABLE": 1})

    record, trace = commlens.load(tmp_path / "records"), commlens.load(tmp_path / "traces")
    names = ["rank", "op", "backend", "group", "group_size"]
    names += ["bytes", "dtype", "root", "peer", "tag", "input_splits"] * ("without" not in rows)
    names += ["seq", "site", "input_shapes", "reduce_op"] * (rows == "ours")
    assert (
        trace.events.select(names).rows()
        == record.events.filter(region="active").select(names).rows()
    )
    report = trace.report()
    # Writing a trace is a pause of its own, which the record has and the traces don't.
    assert [each.rank for each in report.stragglers] == [1]
    assert record.report().stragglers[0].rank == 1
    assert report.stragglers[0].delay_s == pytest.approx(STEPS * DELAY_S, rel=0.3)
    assert (report.steps.count, report.steps.source) == (STEPS, "profiler")
    assert trace.check().findings == ()


@pytest.mark.smoke
@pytest.mark.parametrize("form", ["", "_json"])
def test_flight_recorder_dumps_of_a_gloo_hang(run_job, tmp_path, form):
    if not hasattr(torch._C._distributed_c10d, f"_dump_fr_trace{form}"):
        pytest.skip("this torch can't dump Gloo's Flight Recorder")

    def job(rank):
        pair = dist.new_group([0, 2], group_desc="ends")
        dist.all_reduce(torch.ones(3), group=pair) if rank != 1 else None
        dist.barrier()
        work = dist.all_reduce(torch.ones(5), async_op=True) if rank != 1 else None
        dump = getattr(torch._C._distributed_c10d, f"_dump_fr_trace{form}")
        time.sleep(0.2)  # an entry is retired just after its op has ended
        (tmp_path / f"trace_{rank}").write_bytes(dump())
        wait_until(lambda: len(list(tmp_path.iterdir())) == 3)
        work.wait() if work else dist.all_reduce(torch.ones(5))

    run_job(job, 3, {"TORCH_FR_BUFFER_SIZE": 100})
    run = commlens.load(tmp_path)
    assert run.events.filter(rank=2).select("op", "group", "bytes", "status").rows() == [
        ("all_reduce", "ends", 12, "ok"),
        ("barrier", "default", 0, "ok"),
        ("all_reduce", "default", 20, "pending"),
    ]
    [finding] = run.check().findings
    assert (finding.kind, finding.ranks, finding.waiting) == ("missing", (1,), (0, 2))
    assert form or finding.site.startswith(__file__)
