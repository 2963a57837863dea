"""Device timing, from the dispatcher to the driver, on a simulated GPU whose truth is known.

A kernel is stuck until the test lets it go, so nothing here depends on the machine's speed.
"""

import gc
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
from support import cli, simulation
from support.ranks import start_job, wait_until
from support.simulation import LAUNCHES, MS, Kernel, all_reduce, ones, ops, settled

CLOCK_ERROR_NS = 2 * MS  # of two anchors at their worst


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


@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
def test_buckets_that_nobody_waits_for_are_timed_without_touching_the_job(run, backend):
    def job():
        tensor = ones(4)
        alive = weakref.ref(tensor)
        compute = Kernel()
        launch = lambda: dist.all_reduce(tensor, async_op=True).get_future().done()  # noqa: E731
        kernels = [Kernel(launch, duration_ns=n * 10 * MS) for n in (3, 1, 2)]
        tensor = None
        gc.collect()
        freed = alive() is None
        for kernel in (*kernels, compute):
            kernel.release()
        return settled(), [kernel.times for kernel in kernels], freed, simulation.counts()

    events, times, freed, counts = run(job, backend)
    for event, true in zip(events, times, strict=True):
        assert_times(event, true)
        assert (event.blocked_start_ns, event.future_taken) == (None, True)
    assert [event.ready_ns for event in events] == [
        None,
        *[pytest.approx(times[0][0], abs=CLOCK_ERROR_NS)] * 2,
    ]
    assert (freed, counts.intrusions) == (True, 3 * (backend == "nccl2"))  # the job's own futures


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
            simulation.synchronize()
            kernels.append((overlapped.times[1], op.times[1]))
        return kernels[0], settled()

    exposed_ns, (exposed, hidden) = run(job)
    blocked_ns = exposed.blocked_start_ns, exposed.blocked_end_ns
    assert blocked_ns == pytest.approx(exposed_ns, abs=CLOCK_ERROR_NS)
    assert (hidden.blocked_start_ns, hidden.blocked_end_ns) == (None, None)


@pytest.mark.parametrize(
    ("backend", "how", "env"),
    [
        ("nccl", "irecv", {}),
        ("nccl", "batch", {}),
        ("nccl2", "async", {}),
        ("nccl", "async", {"CUDA_DEVICE_MAX_CONNECTIONS": 4, "COMMLENS_DEVICE_TIMING": "always"}),
    ],
)
def test_an_end_that_only_a_wait_can_show_is_a_bound_or_unknown(run, backend, how, env):
    def job():
        kernel = Kernel(LAUNCHES[how])
        kernel.finish()
        time.sleep(0.05)
        kernel.work[0].wait()
        waited = settled()
        LAUNCHES[how]()
        return kernel.times[1], waited, settled()[len(waited) :], simulation.counts()

    end_ns, waited, dropped, counts = run(job, backend, **env)
    assert set(outcomes(waited)) == {("ok", "observed")}
    assert waited[0].end_ns > end_ns
    assert {(event.timing, event.end_ns) for event in dropped} == {("launch", None)}
    assert (counts.intrusions, counts.streams) == (1, 1)  # the job's own wait; our anchor


def test_a_recv_posted_long_ahead_holds_up_no_other_op(run):
    def job():
        posted = Kernel(LAUNCHES["irecv"])
        other = dist.new_group([0], use_local_synchronization=True)
        simulation.attach(other)
        compute = Kernel()
        kernel = Kernel(lambda: all_reduce(group=other, async_op=True))
        compute.release()
        kernel.finish()
        wait_until(lambda: commlens.events()[1].status == "ok")
        return posted.times[1], kernel.times, commlens.events()

    never, times, (posted, reduced) = run(job)
    assert (never, posted.status) == (None, "pending")
    assert_times(reduced, times)


def test_sends_queue_behind_collectives_where_the_group_has_one_stream(run):
    def job():
        dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
        compute = Kernel()
        kernels = [Kernel(LAUNCHES[how], duration_ns=30 * MS) for how in ("async", "send")]
        for kernel in (*kernels, compute):
            kernel.release()
        return settled()[1], kernels[1].times

    assert_times(*run(job))


ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": 1}


@pytest.mark.parametrize(("timing", "overlaps"), [(1, True), ("always", False)])
def test_with_one_hardware_queue_the_job_keeps_its_overlap(run, timing, overlaps):
    def job():
        gate = Kernel()
        op = Kernel(LAUNCHES["async"], duration_ns=20 * MS)
        other = dist.new_group([0], use_local_synchronization=True)
        simulation.attach(other)
        kernels = [op, Kernel(lambda: all_reduce(group=other)), Kernel()]
        op.work[0].wait()
        for kernel in (*kernels, gate):
            kernel.release()
        simulation.synchronize()
        return kernels[-1].times[1] < op.times[1], settled()

    overlapped, events = run(job, **ONE_QUEUE, COMMLENS_DEVICE_TIMING=timing)
    assert overlapped == overlaps
    assert [event.start_ns is None for event in events] == [overlaps] * 2


def test_with_one_hardware_queue_a_hang_is_found_and_the_report_says_why_it_has_no_times(
    simulated, tmp_path
):
    def job(rank):
        simulation.attach()
        for _ in range(10):
            all_reduce()
            simulation.optimizer_step()
        simulation.hang(all_reduce if rank == 0 else None)
        all_reduce()
        all_reduce()

    env = ONE_QUEUE | {"COMMLENS_DIR": tmp_path, "COMMLENS_DEVICE_TIMING": 1}
    with start_job(job, 2, env) as (_, results):
        results()
        [finding] = wait_until(lambda: commlens.load(tmp_path).check(0.5).findings)
        text = cli.commlens_cli("report", tmp_path).stdout
    assert (finding.kind, finding.ranks, finding.waiting, finding.seq) == (
        "stalled",
        (1,),
        (0,),
        11,
    )
    assert "20 events on ranks 0-1 were followed to their end but not timed" in text
    assert "No rank holds" not in text


def test_a_gpu_that_is_late_is_in_no_cycle_with_the_ops_that_its_host_ran_ahead_to(
    simulated, tmp_path
):
    def job(rank):
        simulation.attach()
        all_reduce()
        if rank == 1:
            simulation.hang()
        Kernel(LAUNCHES["async"]).work[0].wait()
        all_reduce()

    with start_job(job, 2, {"COMMLENS_DIR": tmp_path, "COMMLENS_DEVICE_TIMING": 1}) as (_, results):
        results()
        wait_until(lambda: commlens.load(tmp_path).check(0.5).findings)
        check = commlens.load(tmp_path).check(0.1)
    assert [(f.kind, f.suspected, f.ranks, f.held_up, f.seq) for f in check.findings] == [
        ("stalled", True, (1,), (0,), 2)
    ]
    assert check.hosts_at_fault == [os.uname().nodename]


@pytest.mark.parametrize("shut_down", [True, False])
def test_a_group_is_never_destroyed_by_our_thread(run, shut_down):
    def job():
        group = dist.new_group([0], use_local_synchronization=True)
        simulation.attach(group)
        Kernel()
        all_reduce(group=group)
        ops.slow_probes(300)
        probes = ops.probes()
        wait_until(lambda: ops.probes() > probes)
        if not shut_down:
            dist.ProcessGroup.shutdown = lambda self: None
        ops.release(0, 0)
        dist.destroy_process_group(group)
        group = None
        gc.collect()
        time.sleep(0.5)
        return simulation.counts().destroyed_elsewhere

    assert run(job) == 0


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
    with pytest.raises(RuntimeError, match="timed out in blocking wait"):
        kernel.work[0].wait(timedelta(seconds=1))


FAILURES = {
    "timed out": lambda _: ops.time_out(dist.group.WORLD.group_name),
    "timed out ": timed_out_wait,
    "aborted": lambda _: dist.group.WORLD.abort(),
    "aborted ": lambda _: dist.group.WORLD._get_backend(torch.device("cuda")).abort(),
    "CUDA_ERROR_ILLEGAL_ADDRESS": lambda _: ops.set_query_error(700),
}


@pytest.mark.parametrize("cause", FAILURES, ids=["watchdog", "wait", "group", "backend", "fault"])
def test_an_op_that_was_cut_short_has_failed(run, cause):
    def job():
        Kernel(all_reduce).finish()
        settled()
        stuck = Kernel(LAUNCHES["async"])
        all_reduce()
        FAILURES[cause](stuck)
        return settled()

    done, *cut_short = run(job)
    assert (done.status, [event.status for event in cut_short]) == ("ok", ["failed"] * 2)
    assert all(cause.strip() in event.error for event in cut_short)


@pytest.mark.parametrize("error", [2, 400], ids=["out-of-memory", "invalid-handle"])
def test_an_error_of_our_own_costs_the_times_and_fails_no_op(run, error):
    def job():
        running = Kernel(all_reduce)
        ops.set_query_error(error)
        settled()
        ops.set_query_error(0)
        running.finish()
        Kernel(all_reduce).finish()
        return settled()

    assert [(each.status, each.timing) for each in run(job)] == [("ok", "launch"), ("ok", "device")]


def captured():
    ops.capture(True)
    all_reduce()
    all_reduce(async_op=True).wait()
    ops.capture(False)


def in_a_batch_that_we_did_not_see():
    dist.ProcessGroup._start_coalescing.__wrapped__(dist.group.WORLD, torch.device("cuda"))
    assert dist.isend(ones(4), 1) is None


UNTIMED = {
    "capture": captured,
    "a GPU without a context": lambda: dist.all_reduce(ones(4, ordinal=1)),
    "an unseen batch": in_a_batch_that_we_did_not_see,
    "no anchor": lambda: (ops.set_saturated(True), all_reduce()),
}


@pytest.mark.parametrize("why", UNTIMED)
def test_what_cannot_be_timed_is_a_launch(run, why):
    events = run(lambda: (UNTIMED[why](), settled())[1])
    assert {(e.status, e.timing, e.start_ns, e.end_ns) for e in events} == {
        ("ok", "launch", None, None)
    }


def test_a_host_too_far_ahead_gets_launches_and_then_times_again(run):
    def job():
        compute = Kernel()
        ops.next_kernels(0, False)
        for _ in range(8200):
            all_reduce()
        compute.finish()
        settled()
        all_reduce()
        return [event.timing for event in settled()], simulation.counts().events

    timings, device_events = run(job)
    assert timings == ["device"] * 8192 + ["launch"] * 8 + ["device"]
    assert device_events <= 16_384 + 2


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
        ([], {}, "launch"),
        ([], {"COMMLENS_DEVICE_TIMING": 1}, "device"),
        ([cli.COMMLENS, "run"], {}, "device"),
        ([cli.COMMLENS, "run"], {"COMMLENS_DEVICE_TIMING": 0}, "launch"),
        ([cli.COMMLENS, "run", "--nccl-plugin"], {}, "kernel"),
    ],
)
def test_when_timing_is_on_and_that_the_last_op_is_in_at_exit(
    simulated, tmp_path, launcher, env, timing
):
    source = """if True:
        import commlens, torch.distributed as dist
        from support import simulation
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        name = simulation.attach()
        dist.all_reduce(simulation.ones(4))
        simulation.ops.drain(name)
    """
    env = env | {"COMMLENS_DIR": tmp_path, "PYTHONPATH": cli.ROOT / "tests"}
    cli.run(*launcher, sys.executable, "-c", source, env=env)
    run = commlens.load(tmp_path)
    assert run.events.select("status", "timing").rows() == [("ok", timing)]
    assert any("COMMLENS_DEVICE_TIMING=1" in text for text in run.report().warnings) == (
        timing == "launch"
    )
