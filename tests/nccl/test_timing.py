"""Device timing, from the dispatcher to the driver, on an emulated GPU whose truth is known.

A kernel is stuck until the test lets it go, so nothing here depends on the machine's speed.
"""

import os
import sys
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import commlens
from support import cli, emulator
from support.emulator import LAUNCHES, MS, Kernel, all_reduce, ones, settled
from support.ranks import wait_until
from support.unseen import unseen_ways

CLOCK_ERROR_NS = 2 * MS  # of two syncs of the clock at their worst


def outcomes(events):
    return [(event.status, event.timing) for event in events]


def assert_times(event, times):
    assert (event.status, event.timing) == ("ok", "device")
    assert (event.start_ns, event.end_ns) == pytest.approx(times, abs=CLOCK_ERROR_NS)


@pytest.mark.parametrize(
    ("backend", "how"),
    [("nccl", how) for how in LAUNCHES] + [("nccl2", how) for how in list(LAUNCHES)[:5]],
)
def test_an_op_has_its_kernels_times_however_far_ahead_the_host_is(run, backend, how):
    def job():
        compute = Kernel(duration_ns=20 * MS)
        kernel = Kernel(LAUNCHES[how], duration_ns=30 * MS)
        for work in kernel.work or []:
            work.wait()
        queued = commlens.events()
        compute.finish()
        wait_until(lambda: commlens.events()[0].blocked_start_ns)
        stuck = commlens.events()
        kernel.finish()
        wait_until(lambda: commlens.events()[-1].blocked_end_ns)
        return queued, stuck, settled(), kernel.times

    queued, stuck, ended, times = run(job, backend)
    assert {(event.status, event.start_ns, event.end_ns) for event in queued} == {
        ("pending", None, None)
    }
    assert {(event.status, event.end_ns) for event in stuck} == {("pending", None)}
    for before, event in zip(stuck, ended, strict=True):
        assert_times(event, times)
        assert before.start_ns == event.start_ns
        assert (event.blocked_start_ns, event.blocked_end_ns) == pytest.approx(
            times, abs=CLOCK_ERROR_NS
        )


def test_buckets_that_nobody_waits_for_are_timed_and_keep_no_tensor_alive(run):
    def job():
        tensor = ones(4)
        alive = weakref.ref(tensor)
        compute = Kernel()
        launch = lambda: dist.all_reduce(tensor, async_op=True).get_future().done()  # noqa: E731
        kernels = [Kernel(launch, duration_ns=n * 10 * MS) for n in (3, 1, 2)]
        tensor = None
        for kernel in (*kernels, compute):
            kernel.release()
        events = settled()
        wait_until(lambda: all_reduce() or alive() is None)  # torch lets go at a later op
        return events, [kernel.times for kernel in kernels]

    events, times = run(job)
    for event, true in zip(events, times, strict=True):
        assert_times(event, true)
        assert (event.blocked_start_ns, event.future_taken, event.waited) == (None, True, None)
    assert [event.ready_ns for event in events] == [
        None,
        *[pytest.approx(times[0][0], abs=CLOCK_ERROR_NS)] * 2,
    ]


def test_nccl2_waits_when_its_future_is_taken(run):
    def job():
        compute = Kernel()
        kernel = Kernel(lambda: all_reduce(async_op=True).get_future(), duration_ns=30 * MS)
        kernel.release()
        compute.release()
        return settled(), kernel.times

    [event], times = run(job, "nccl2")
    assert_times(event, times)
    assert (event.blocked_start_ns, event.blocked_end_ns) == (event.start_ns, event.end_ns)


def test_a_wait_blocks_for_what_the_overlap_did_not_hide(run):
    def job():
        kernels = []
        for compute_ms in (10, 60):
            gate = Kernel(duration_ns=0)
            op = Kernel(LAUNCHES["async"], duration_ns=40 * MS)
            overlapped = Kernel(duration_ns=compute_ms * MS)
            op.work[0].wait()
            for kernel in (op, overlapped, gate):
                kernel.release()
            torch.cuda.synchronize()
            kernels.append((overlapped.times[1], op.times[1]))
        return kernels[0], settled()

    exposed_ns, (exposed, hidden) = run(job)
    blocked_ns = exposed.blocked_start_ns, exposed.blocked_end_ns
    assert blocked_ns == pytest.approx(exposed_ns, abs=CLOCK_ERROR_NS)
    assert (hidden.blocked_start_ns, hidden.blocked_end_ns) == (None, None)


@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
@pytest.mark.parametrize("how", ["irecv", "batch"])
def test_an_end_that_only_a_wait_can_show_is_a_bound_or_unknown(run, backend, how):
    def job():
        kernel = Kernel(LAUNCHES[how])
        kernel.finish()
        time.sleep(0.05)
        kernel.work[0].wait()
        waited = settled()
        LAUNCHES[how]()
        return kernel.times[1], waited, settled()[len(waited) :]

    end_ns, waited, dropped = run(job, backend)
    assert set(outcomes(waited)) == {("ok", "observed")}
    assert waited[0].end_ns > end_ns
    assert {(e.timing, e.end_ns, e.waited) for e in dropped} == {("launch", None, False)}


def test_a_recv_posted_long_ahead_holds_up_no_other_op(run):
    def job():
        posted = Kernel(LAUNCHES["irecv"])
        other = dist.new_group()
        compute = Kernel()
        kernel = Kernel(lambda: all_reduce(group=other, async_op=True))
        compute.release()
        kernel.finish()
        wait_until(lambda: commlens.events()[1].status == "ok")
        return posted.times[1], kernel.times, commlens.events()

    never, times, (posted, reduced) = run(job)
    assert (never, posted.status) == (0, "pending")
    assert_times(reduced, times)


def test_sends_queue_behind_collectives_where_the_group_has_one_stream(run):
    def job():
        dist.destroy_process_group()
        emulator.join_alone(device_id=torch.device("cuda", 0))
        compute = Kernel()
        kernels = [Kernel(LAUNCHES[how], duration_ns=30 * MS) for how in ("async", "send")]
        for kernel in (*kernels, compute):
            kernel.release()
        return settled()[1], kernels[1].times

    assert_times(*run(job))


ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": 1}


@pytest.mark.parametrize("streams", [7, 8, 9])
@pytest.mark.parametrize("timing", ["", 1], ids=["import", "run"])
def test_an_op_overlaps_whichever_hardware_queue_its_stream_shares(run, timing, streams):
    """The groups' streams take the queues in turn, so one of them gets the compute stream's."""

    def job():
        groups = [dist.new_group() for _ in range(streams)]
        for group in groups:
            all_reduce(group=group, async_op=True).wait()
        gate = Kernel()
        op = Kernel(lambda: all_reduce(group=groups[-1], async_op=True), duration_ns=20 * MS)
        compute = Kernel()
        op.work.wait()
        for kernel in (op, compute, gate):
            kernel.release()
        torch.cuda.synchronize()
        return compute.times[1] < op.times[1]

    assert run(job, COMMLENS_DEVICE_TIMING=timing)


@pytest.mark.parametrize(("timing", "overlaps"), [(1, True), ("always", False)])
def test_with_one_hardware_queue_the_job_keeps_its_overlap(run, timing, overlaps):
    def job():
        gate = Kernel()
        op = Kernel(LAUNCHES["async"], duration_ns=20 * MS)
        other = dist.new_group()
        kernels = [op, Kernel(lambda: all_reduce(group=other)), Kernel()]
        op.work[0].wait()
        for kernel in (*kernels, gate):
            kernel.release()
        torch.cuda.synchronize()
        return kernels[-1].times[1] < op.times[1], settled()

    overlapped, events = run(job, **ONE_QUEUE, COMMLENS_DEVICE_TIMING=timing)
    assert overlapped == overlaps
    assert all(event.start_ns for event in events)


def test_with_one_hardware_queue_the_same_sample_of_steps_is_timed_on_every_rank(start, tmp_path):
    def job(rank):
        for _ in range(140):
            torch.cuda._sleep(MS * (1 + rank))
            all_reduce()
            emulator.optimizer_step()
            torch.cuda.synchronize()
        settled()

    with start(job, **ONE_QUEUE) as (_, results):
        results()
    run = commlens.load(tmp_path)
    sample = [*range(32), *range(64, 69), *range(128, 133)]
    assert run.events.drop_nulls("start_ns")["number"].to_list() == sample * 2
    assert run.phases.drop_nulls("device_end_ns")["optimizer_step"].to_list() == sample * 2
    assert set(run.events["status"]) == {"ok"}
    assert "196 events on ranks 0-1 were followed to their end" in " ".join(run.report().warnings)


@pytest.mark.parametrize("steps", [10, 40], ids=["in the sample", "outside it"])
def test_with_one_hardware_queue_a_hang_is_found(start, tmp_path, steps):
    def job(rank):
        for _ in range(steps):
            all_reduce()
            emulator.optimizer_step()
        emulator.hang(all_reduce if rank == 0 else None)
        all_reduce()
        all_reduce()

    with start(job, **ONE_QUEUE) as (_, results):
        results()
        [found] = wait_until(lambda: commlens.load(tmp_path).check(0.5).findings)
    assert (found.kind, found.ranks, found.waiting, found.seq) == ("stalled", (1,), (0,), steps + 1)


def test_a_gpu_that_is_late_is_in_no_cycle_with_the_ops_that_its_host_ran_ahead_to(start, tmp_path):
    def job(rank):
        all_reduce()
        if rank == 1:
            emulator.hang()
        Kernel(LAUNCHES["async"]).work[0].wait()
        all_reduce()

    with start(job) as (_, results):
        results()
        wait_until(lambda: commlens.load(tmp_path).check(0.5).findings)
        check = commlens.load(tmp_path).check(0.1)
    assert [(f.kind, f.suspected, f.ranks, f.held_up, f.seq) for f in check.findings] == [
        ("stalled", True, (1,), (0,), 2)
    ]
    assert check.hosts_at_fault == [os.uname().nodename]


def test_a_profiler_that_is_stopped_from_cpp_has_its_texts_left_alone(run):
    def job():
        profile(activities=[ProfilerActivity.CPU], record_shapes=True).start()
        Kernel(all_reduce).finish()
        settled()
        kernel = Kernel(all_reduce)
        result = torch._C._autograd._disable_profiler()
        kernel.finish()
        settled()
        return [row.kwinputs()["status"] for row in result.events() if "commlens" in row.name()]

    assert run(job) == ["ok", "pending"]


def timed_out_wait(kernel):
    with pytest.raises(RuntimeError, match=r"timed out|timeout"):
        kernel.work[0].wait(timedelta(seconds=0.2))


FAILURES = {
    "timed out": timed_out_wait,
    "aborted": lambda _: dist.group.WORLD.abort(),
    "aborted ": lambda _: dist.group.WORLD._get_backend(torch.device("cuda")).abort(),
    "CUDA_ERROR_ILLEGAL_ADDRESS": lambda _: emulator.set_errors(driver=700),
}


@pytest.mark.parametrize("cause", FAILURES, ids=["wait", "group", "backend", "fault"])
def test_an_op_that_was_cut_short_has_failed(run, cause):
    def job():
        Kernel(all_reduce).finish()
        settled()
        stuck = Kernel(LAUNCHES["async"])
        all_reduce()
        FAILURES[cause](stuck)
        return settled()

    done, *cut_short = run(job, TORCH_NCCL_ASYNC_ERROR_HANDLING=2, TORCH_NCCL_DUMP_ON_TIMEOUT=0)
    assert (done.status, [event.status for event in cut_short]) == ("ok", ["failed"] * 2)
    assert all(cause.strip() in event.error for event in cut_short)


@pytest.mark.parametrize("error", [2, 400], ids=["out-of-memory", "invalid-handle"])
def test_an_error_of_our_own_costs_the_times_and_fails_no_op(run, error):
    def job():
        running = Kernel(all_reduce)
        emulator.set_errors(driver=error)
        settled()
        emulator.set_errors()
        running.finish()
        Kernel(all_reduce).finish()
        return settled()

    assert [(each.status, each.timing) for each in run(job)] == [("ok", "launch"), ("ok", "device")]


def captured():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        all_reduce()
        all_reduce(async_op=True).wait()


def in_a_batch_that_we_did_not_see():
    dist.ProcessGroup._start_coalescing.__wrapped__(dist.group.WORLD, torch.device("cuda"))
    assert dist.isend(ones(4), 1) is None


@pytest.mark.parametrize("launch", [captured, in_a_batch_that_we_did_not_see])
def test_what_cannot_be_timed_is_a_launch(run, launch):
    events = run(lambda: (all_reduce(), launch(), settled()[1:])[-1])
    assert {(e.status, e.timing, e.start_ns, e.end_ns) for e in events} == {
        ("ok", "launch", None, None)
    }


def test_a_host_too_far_ahead_gets_launches_and_then_times_again(run):
    def job():
        compute = Kernel()
        emulator.set_kernels(0)
        tensor = ones(4)
        for _ in range(8200):
            dist.all_reduce(tensor)
        compute.finish()
        settled()
        all_reduce()
        return [event.timing for event in settled()], emulator.counts().driver_events

    timings, device_events = run(job, EMULATOR_LAUNCH_QUEUE=10**5)
    assert timings == ["device"] * 8191 + ["launch"] * 9 + ["device"]  # the clock keeps one event
    assert device_events == 16_384


def test_a_row_is_the_parent_of_what_its_dispatch_launches(run):
    def job():
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            Kernel(all_reduce)
        [row] = [event for event in profiler.events() if "commlens" in event.name]
        return row.is_async, row.cpu_parent.name

    assert run(job) == (False, "c10d::allreduce_")


@pytest.mark.parametrize(
    ("launcher", "env", "timing"),
    [
        ([], {}, "device"),
        ([cli.COMMLENS, "run"], {"COMMLENS_DEVICE_TIMING": 0}, "launch"),
        ([cli.COMMLENS, "run", "--nccl-plugin"], {}, "kernel"),
    ],
)
def test_when_timing_is_on_and_that_the_last_op_is_in_at_exit(
    emulated, tmp_path, launcher, env, timing
):
    source = """if True:
        import commlens, torch, torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2)
        tensor = torch.ones(2**16, device="cuda")
        torch.cuda._sleep(10**9)
        dist.all_reduce(tensor)
        dist.destroy_process_group()
    """
    env = env | emulator.ALONE | {"COMMLENS_DIR": tmp_path}
    cli.run(*launcher, sys.executable, "-c", source, env=env)
    run = commlens.load(tmp_path)
    assert run.events.select("status", "timing").rows() == [("ok", timing)]
    assert any("COMMLENS_DEVICE_TIMING=0" in text for text in run.report().warnings) == (
        timing == "launch"
    )


def symmetric_ops():
    """A job that named them itself could not be pickled."""
    return torch.ops.symm_mem


def test_ops_on_symmetric_memory_are_timed_and_numbered_apart(run):
    def job():
        def kernel(tensor, *_):  # the real ones need memory that GPUs share
            torch.cuda._sleep(1)
            return tensor

        library, name = torch.library.Library("symm_mem", "IMPL"), dist.group.WORLD.group_name
        for op in ("two_shot_all_reduce_", "multimem_all_gather_out"):
            library.impl(op, kernel, "CUDA")
        all_reduce()
        gate, ops = Kernel(), symmetric_ops()
        kernels = [
            Kernel(lambda: ops.two_shot_all_reduce_(ones(2, 3), "sum", name), duration_ns=20 * MS),
            Kernel(lambda: ops.multimem_all_gather_out(ones(4), name, ones(8)), duration_ns=9 * MS),
        ]
        all_reduce()
        for each in (*kernels, gate):
            each.release()
        return settled(), [each.times for each in kernels]

    events, times = run(job)
    assert [(e.backend, e.op, e.seq, e.bytes, e.reduce_op, e.group) for e in events] == [
        ("nccl", "all_reduce", 1, 16, "sum", "default"),
        ("symm_mem", "all_reduce", 1, 24, "sum", "default"),
        ("symm_mem", "all_gather", 2, 32, None, "default"),
        ("nccl", "all_reduce", 2, 16, "sum", "default"),
    ]
    assert events[0].group_id != events[1].group_id
    for event, true in zip(events[1:], times, strict=False):
        assert_times(event, true)
        assert (event.blocked_start_ns, event.blocked_end_ns) == (event.start_ns, event.end_ns)


def test_the_report_says_that_graphs_are_replayed_and_symmetric_memory_is_used(start, tmp_path):
    def job(rank):
        all_reduce()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            all_reduce()
        if rank == 1:
            graph.replay()
            graph.replay()
            torch._C._distributed_c10d._SymmetricMemory.rendezvous(ones(4), "0")

    with start(job) as (_, results):
        results()
    [warning] = [each for each in commlens.load(tmp_path).report().warnings if "bypasses" in each]
    assert warning.endswith("In use on rank 1: CUDA graphs, symmetric memory")


def test_a_graph_without_communication_is_not_noted_as_unseen(run):
    def job():
        values = ones(4)
        with torch.cuda.graph(with_an_op := torch.cuda.CUDAGraph()):
            all_reduce()
        with torch.cuda.graph(only_compute := torch.cuda.CUDAGraph()):
            values += 1
        all_reduce()
        only_compute.replay()
        before = unseen_ways()
        with_an_op.replay()
        return values.tolist(), before, unseen_ways()

    assert run(job) == ([2] * 4, (), ("CUDA graphs",))
