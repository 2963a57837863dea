"""The real plugin library, opened with dlopen and called from threads in NCCL's order."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import commlens
from support import cli, emulator
from support.emulator import LAUNCHES, MS, Kernel, all_reduce, ones
from support.ranks import wait_until

KERNELS = {"COMMLENS_NCCL_PLUGIN": 1}
PROXY = {"COMMLENS_NCCL_PLUGIN": "proxy"}


def timed_by_kernels(first=0):
    """The events from the `first`, once the proxy has reported them."""

    def are_reported():
        return {(each.status, each.timing) for each in commlens.events()[first:]} == {
            ("ok", "kernel")
        }

    wait_until(are_reported)
    return commlens.events()[first:]


def captured(launch):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch()
    return graph


def assert_kernel_times(event, times):
    start_ns, end_ns = times
    assert (event.status, event.timing) == ("ok", "kernel")
    assert event.end_ns - event.start_ns == end_ns - start_ns
    assert start_ns <= event.start_ns  # late by what the proxy takes to notice
    assert event.end_ns <= time.monotonic_ns()


def all_to_all():
    return dist.all_to_all([ones(4), ones(4)], [ones(4), ones(4)])


@pytest.mark.parametrize("device_timing", [0, 1])
@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
def test_each_c10d_op_gets_its_kernels_times_and_no_second_event(run, backend, device_timing):
    launches = list(LAUNCHES.values())[: 7 if backend == "nccl" else 5]

    def job():
        pairs = []
        for index, launch in enumerate(launches, start=1):
            known = len(commlens.events())
            gate, kernel = Kernel(), Kernel(launch, duration_ns=index * MS)
            assert {event.status for event in commlens.events()[known:]} == {"pending"}
            for work in kernel.work or []:
                work.wait()
            kernel.release()
            gate.release()
            pairs += [(event, kernel.times) for event in timed_by_kernels(known)]
        return pairs

    pairs = run(job, backend, **KERNELS, COMMLENS_DEVICE_TIMING=device_timing)
    for event, times in pairs:
        assert_kernel_times(event, times)
    ring, message = ("ring", "ll128", 4), (None, None, 1)
    assert [(e.op, e.origin, (e.algorithm, e.protocol, e.channels)) for e, _ in pairs] == [
        *[("all_reduce", "c10d", ring)] * 2,
        *[("send", "c10d", message), ("recv", "c10d", message)] * 2,
        *[("reduce", "c10d", ring)] * (4 if backend == "nccl" else 0),
    ]


def replay_after_an_eager_op():
    all_reduce()
    graph = captured(all_reduce)
    all_reduce()
    graph.replay()


def broadcasts_from_two_roots():
    all_reduce()
    tensors = ones(4), ones(4)
    with dist._coalescing_manager(device=tensors[0].device):
        for root, tensor in enumerate(tensors):
            dist.broadcast(tensor, root)


def captured_broadcast():
    all_reduce()
    graph = captured(lambda: dist.broadcast(ones(4), 0))
    graph.replay()
    graph.replay()


@pytest.mark.parametrize("device_timing", [0, 1])
def test_lone_broadcasts_cost_later_ops_no_kernel_times(run, device_timing):
    def job():
        for root in (0, 1):
            dist.broadcast(ones(4), root)
        gate, kernel = Kernel(), Kernel(all_reduce, duration_ns=20 * MS)
        kernel.release()
        gate.release()
        return *timed_by_kernels(2), kernel.times

    assert_kernel_times(*run(job, **KERNELS, COMMLENS_DEVICE_TIMING=device_timing))


@pytest.mark.parametrize("device_timing", [0, 1])
@pytest.mark.parametrize(
    "upset", [all_to_all, replay_after_an_eager_op, broadcasts_from_two_roots, captured_broadcast]
)
def test_another_kernels_times_are_dropped_and_end_no_op(run, tmp_path, upset, device_timing):
    def job():
        upset()
        torch.cuda.synchronize()
        gate = Kernel()
        kernels = [Kernel(all_reduce, duration_ns=n * 10 * MS) for n in (1, 2)]
        stuck = Kernel(all_reduce)
        for kernel in (*kernels, gate):
            kernel.release()
        wait_until(lambda: stuck.times[0])
        time.sleep(0.1)
        return commlens.events()[-3:], [kernel.times for kernel in kernels]

    env = KERNELS | {"COMMLENS_DEVICE_TIMING": device_timing, "COMMLENS_DIR": tmp_path}
    (*ended, stuck), times = run(job, **env)
    if device_timing:
        assert (stuck.status, stuck.end_ns) == ("pending", None)
        for event, true in zip(ended, times, strict=True):
            assert (event.start_ns, event.end_ns) == pytest.approx(true, abs=2 * MS)
    else:
        assert {(event.timing, event.end_ns) for event in (*ended, stuck)} == {("launch", None)}
    assert "NCCL's kernel times were left out" in " ".join(
        commlens.load(tmp_path).report().warnings
    )


@pytest.mark.parametrize("device_timing", [0, 1])
def test_a_channel_that_nccl_never_reports_leaves_no_op_pending(run, device_timing):
    def job():
        for skip in (True, False):
            emulator.skip_a_channel(skip)
            gate = Kernel()
            all_reduce()
            gate.release()
        timed_by_kernels(1)
        return commlens.events()

    events = run(job, **KERNELS, COMMLENS_DEVICE_TIMING=device_timing)
    assert [event.status for event in events] == ["ok", "ok"]
    assert events[0].timing == ("device" if device_timing else "launch")


def test_on_rocm_the_plugin_stays_out_even_if_nccl_is_told_to_open_it(emulated):
    source = """if True:
        import torch, torch.distributed as dist
        torch.version.hip = "7.0"
        import commlens
        torch.version.hip = None
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2)
        dist.all_reduce(torch.ones(4, device="cuda"))
        dist.destroy_process_group()
        print(commlens.events()[0].channels)
    """
    done = cli.python(source, env=KERNELS | emulator.ALONE | {"NCCL_PROFILER_PLUGIN": "commlens"})
    assert done.stdout == "None\n" and "RCCL's kernel times" in done.stderr


def test_each_replay_after_a_warm_up_is_timed_and_one_that_hangs_is_pending(run):
    def both():
        with commlens.region("graph"):
            dist.all_reduce(ones(2, 3), dist.ReduceOp.MAX)
            dist.reduce(ones(4), 0)

    def job():
        all_reduce()
        graph = captured(both)
        for replay in (1, 2):
            emulator.set_kernels(replay * MS)
            graph.replay()
            torch.cuda.synchronize()
            timed_by_kernels(3)
            commlens.step()
        times = [entry[-2:] for entry in emulator.account() if entry.name != "wait"][-4:]
        emulator.set_kernels(held=True)
        graph.replay()
        wait_until(lambda: len(events := commlens.events()) > 7 and events[7].start_ns)
        return commlens.events()[1:], times

    events, times = run(job, **KERNELS)
    originals, replayed, hung = events[:2], events[2:6], events[6]
    assert {(event.timing, event.status) for event in originals} == {("launch", "ok")}
    assert [(e.origin, e.seq, e.step) for e in replayed] == [
        ("graph", seq, (seq - 1) // 2) for seq in range(1, 5)
    ]
    for event, original, true in zip(replayed, originals * 2, times, strict=True):
        assert_kernel_times(event, true)
        for name in ("op", "group", "input_shapes", "reduce_op", "bytes", "site", "region"):
            assert getattr(event, name) == getattr(original, name)
        assert event.group_id != original.group_id
    assert (hung.origin, hung.status, hung.end_ns) == ("graph", "pending", None)


def test_a_call_that_bypasses_c10d_is_an_event_of_its_own(run):
    def call_nccl(floats):
        backend = dist.group.WORLD._get_backend(torch.device("cuda"))
        return backend._allgather_base(ones(2 * floats), ones(floats))

    def job():
        commlens.disable()
        all_reduce()
        call_nccl(1).wait()
        commlens.enable()
        kernel = Kernel(lambda: call_nccl(10))
        kernel.finish()
        return timed_by_kernels(), kernel.times

    [event], times = run(job, **KERNELS)
    assert_kernel_times(event, times)
    assert (event.origin, event.op, event.bytes, event.dtype) == ("nccl", "all_gather", 80, "int8")
    assert (event.group, event.group_size, event.seq, event.input_shapes) == ("default", 2, 2, None)
    assert event.site.startswith(__file__)


@pytest.mark.parametrize(
    ("level", "finding"),
    [
        (KERNELS, "still running on channel 0, 1, 2, 3"),
        (PROXY, "channel 3 had received 2 of 4 steps from rank 2, and was waiting for the peer"),
    ],
)
def test_after_a_kill_the_record_says_what_had_stopped_moving(start, tmp_path, level, finding):
    def job(rank):
        group = dist.new_group([0, 2], group_desc="ends")
        if rank == 0:
            for _ in range(3):
                all_reduce(group=group)
            emulator.hang(lambda: all_reduce(group=group))

    def running_channels():
        progress = commlens.load(tmp_path).progress.filter(number=3)
        return progress["direction"].null_count()

    with start(job, 3, **level) as (processes, results):
        results()
        wait_until(lambda: running_channels() == 4)
        os.kill(processes[0].pid, signal.SIGKILL)

    run = commlens.load(tmp_path)
    assert run.events["status"].to_list() == ["ok", "ok", "ok", "pending"]
    expected = f"warning: On rank 0, NCCL had not finished all_reduce on ends: {finding}\n"
    assert expected in cli.commlens_cli("report", tmp_path).stdout
    links = run.progress.drop_nulls("direction").select("direction", "status", "nccl_peer", "bytes")
    assert links.rows() == (
        [("recv", "pending", 1, 2000), ("send", "ok", 1, 4000)] if level == PROXY else []
    )


def test_check_names_the_channel_and_peer_that_stalled(start, tmp_path):
    def job(rank):
        all_reduce()
        emulator.hang(all_reduce)

    def stalled():
        findings = commlens.load(tmp_path).check(0.2).findings
        return [found for found in findings if found.link and found.link.steps_done == 2]

    with start(job, **PROXY) as (_, results):
        results()
        [finding] = wait_until(stalled)
    assert (finding.kind, finding.ranks, finding.seq) == ("stalled", (0, 1), 2)
    assert (finding.link.channel, finding.link.direction) == (3, "recv")
    assert "channel 3, rank 0 had received 2 of 4 steps from rank 1" in finding.message


@pytest.mark.parametrize("device_timing", [0, 1])
def test_check_finds_the_missing_rank_however_far_the_others_launched(
    start, tmp_path, device_timing
):
    def job(rank):
        all_reduce()
        if rank == 0:
            emulator.hang(all_reduce)
            all_reduce()

    with start(job, COMMLENS_DEVICE_TIMING=device_timing) as (_, results):
        results()
        [finding] = wait_until(lambda: commlens.load(tmp_path).check(0.5).findings)
    assert (finding.kind, finding.ranks, finding.waiting, finding.seq) == ("missing", (1,), (0,), 2)


def test_check_finds_the_rank_whose_gpu_never_came_to_the_op(start, tmp_path):
    def job(rank):
        all_reduce()
        emulator.hang(all_reduce if rank == 0 else None)
        for _ in range(5 * rank):
            all_reduce()

    with start(job) as (_, results):
        results()
        [finding] = wait_until(lambda: commlens.load(tmp_path).check(0.5).findings)
    assert (finding.kind, finding.ranks, finding.waiting, finding.seq) == ("stalled", (1,), (0,), 2)
    assert "the GPU is stuck in earlier work" in finding.message


@pytest.mark.parametrize("device_timing", [0, 1])
def test_an_aborted_kernel_has_failed(run, device_timing):
    def job():
        Kernel(all_reduce)
        dist.group.WORLD.abort()
        return commlens.events()

    [event] = run(job, **PROXY, COMMLENS_DEVICE_TIMING=device_timing)
    assert event.status == "failed" and "was aborted" in event.error


def test_the_plugin_is_off_unless_it_is_asked_for(run):
    def job():
        all_reduce()
        return os.environ.get("NCCL_PROFILER_PLUGIN"), emulator.settled()[0].channels

    assert run(job) == (None, None)


@pytest.mark.parametrize("where", ["NCCL_PROFILER_PLUGIN", "NCCL_CONF_FILE", "LD_LIBRARY_PATH"])
def test_the_users_plugin_is_never_replaced(hook_built, tmp_path, where):
    (tmp_path / "nccl.conf").write_text("NCCL_DEBUG=WARN\nNCCL_PROFILER_PLUGIN=inspector\n")
    (tmp_path / "libnccl-profiler.so").touch()
    theirs = {"NCCL_PROFILER_PLUGIN": "none", "NCCL_CONF_FILE": tmp_path / "nccl.conf"}
    env = KERNELS | {where: theirs.get(where, tmp_path)}
    done = cli.python(
        "import commlens, os, torch; print(os.getenv('NCCL_PROFILER_PLUGIN'))", env=env
    )
    assert done.stdout.strip() == str(env.get("NCCL_PROFILER_PLUGIN"))
    assert done.stderr.count("the NCCL plugin is off") == 1
