"""Flight Recorder dumps of NCCL jobs: made-up ones, and two real hangs."""

import os
import pickle
import shutil

import pytest

import commlens
from support.cli import shared_data
from support.traces import dump, entry, save


def load(directory, dumps):
    for rank, each in enumerate(dumps):
        (directory / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(each, 2))
    return commlens.load(directory)


def blamed(run):
    return [(finding.kind, finding.ranks, finding.waiting) for finding in run.check().findings]


@pytest.mark.parametrize(
    ("hang", "kind"), [("gpu_error_2nd", "stalled"), ("lock_gil_1st", "missing")]
)
def test_real_hangs(tmp_path, hang, kind):
    dumps = shared_data(f"flight-recorder/{hang}")
    others = tuple(rank for rank in range(16) if rank not in (9, 14))
    assert blamed(commlens.load(dumps)) == [(kind, (9, 14), others)]
    for index, path in enumerate(sorted(dumps.iterdir())):  # their content has their ranks
        shutil.copy(path, tmp_path / f"file-{index}")
    assert blamed(commlens.load(tmp_path)) == [(kind, (9, 14), others)]


def test_the_groups_in_a_dump_tell_its_rank_where_its_name_does_not(tmp_path):
    """On a grid of two by two, only one rank is in both of a dump's groups."""
    for rank, name in enumerate(["d", "b", "a", "c"]):
        rows, columns = [[0, 1], [2, 3]][rank // 2], [[0, 2], [1, 3]][rank % 2]
        groups = {str(1 + rank // 2): rows, str(3 + rank % 2): columns}
        own = dump([entry(0, "all_to_all", 1, min(groups), state="completed")], size=4)
        own["pg_config"] = {key: {"name": key, "ranks": str(each)} for key, each in groups.items()}
        own["entries"][0]["input_sizes"] = [[8 * (rank + 1)]]
        (tmp_path / name).write_bytes(pickle.dumps(own, 2))
    run = commlens.load(tmp_path)
    assert run.events.select("rank", "bytes").rows() == [(0, 32), (1, 64), (2, 96), (3, 128)]
    assert blamed(run) == []  # an all-to-all's sizes may differ


def test_counters_tell_a_rank_that_finished_from_one_that_never_came(tmp_path):
    stalled = dump([entry(50, "all_reduce", 8, "1")], {"0": (3, 3), "1": (8, 7)})
    gone_on = dump([entry(51, "all_reduce_barrier", 4)], {"0": (4, 3), "1": (8, 8)})
    assert blamed(load(tmp_path, [gone_on, stalled, gone_on])) == [("stalled", (1,), (0, 2))]


def test_a_healthy_job_with_wrapped_buffers_batches_and_durations(tmp_path):
    def entries(rank):
        timed = {"duration_ms": 2.0, "time_discovered_completed_ns": 10**18}
        return [
            *[entry(100, "broadcast", 1, "1", "completed")] * (rank == 0),
            entry(101, "all_reduce", 60, state="completed", **timed),
            entry(102, f"send {rank}->{(rank + 1) % 3}", 60, p2p_seq=1),
            entry(103, f"recv {rank}<-{(rank - 1) % 3}", 60, p2p_seq=1),
            entry(104, "coalesced", 60, p2p_seq=1, state="completed"),
        ]

    run = load(tmp_path, [dump(entries(rank)) for rank in range(3)])
    assert blamed(run) == []
    assert run.events.filter(rank=2).select("op", "peer", "status").rows() == [
        ("all_reduce", None, "ok"),
        ("send", 0, "ok"),
        ("recv", 1, "ok"),
    ]
    timed = run.report().ops[0]
    assert (timed.op, timed.duration_s, timed.wait_s) == ("all_reduce", 0.002, None)


def test_a_mismatch_in_json_dumps_and_two_runs(tmp_path):
    for folder, odd_rank, created_ns in (("monday", 0, 10**18), ("tuesday", 2, 2 * 10**18)):
        for rank in range(3):
            name = "broadcast" if rank == odd_rank else "all_reduce"
            save(
                tmp_path / folder / f"dump_{rank}.json",
                dump([entry(0, name, 1, time_created_ns=created_ns)]),
            )
    run = commlens.load(tmp_path)
    assert blamed(run) == [("mismatch", (2,), (0, 1))]
    assert "attempt 2 of 2" in run.warnings[0]
    assert blamed(commlens.load(tmp_path, attempt=1))[0][1] == (0,)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_names_a_global_is_refused_and_not_run(tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "dump_0").write_bytes(pickle.dumps(dump([Trap()]), protocol))
    with pytest.raises(commlens.InputError, match=r"dump_0 .* names posix\.mkdir"):
        commlens.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["dump_{rank}_{pid}", "dump_{pid}_{rank}", "dump_{rank}_2026122"])
def test_a_number_that_the_groups_rule_out_is_no_rank(tmp_path, name):
    for rank, op in enumerate(["all_reduce", "broadcast", "all_reduce"]):
        path = tmp_path / name.format(rank=rank, pid=4711 - rank)
        path.write_bytes(pickle.dumps(dump([entry(0, op, 1)]), 2))
    assert blamed(commlens.load(tmp_path)) == [("mismatch", (1,), (0, 2))]


def test_an_op_that_is_not_known_is_kept_and_counted(tmp_path):
    run = load(tmp_path, [dump([entry(0, "shuffle", 1, state="completed")])] * 3)
    assert len(run.events) == 3 and "3 events is not recognised: shuffle" in run.warnings[0]


@pytest.mark.parametrize(
    ("closing", "part", "op"),
    [
        ("ALLGATHER", "_broadcast_oop", "all_gather"),
        ("REDUCE_SCATTER", "_reduce_oop", "reduce_scatter"),
    ],
)
@pytest.mark.parametrize("state", ["completed", "scheduled"])
def test_an_uneven_collective_is_one_op_with_the_state_of_its_batch(
    tmp_path, closing, part, op, state
):
    parts = [
        entry(size, part, 1, input_sizes=[[size]], output_sizes=[[size]]) for size in (1, 2, 3)
    ]
    last = entry(4, f"{closing}_coalesced", 1, state=state, input_sizes=[], output_sizes=[])
    run = load(tmp_path, [dump([*parts, last])] * 3)
    assert run.events.filter(rank=0).select("op", "bytes").rows() == [(op, 24)]
    assert blamed(run) == ([] if state == "completed" else [("stalled", (), (0, 1, 2))])


@pytest.mark.parametrize(("backend", "device"), [("xccl", "xpu"), ("hccl", "npu")])
def test_another_makers_backend_has_its_own_device(tmp_path, backend, device):
    row = entry(0, "", 1, state="completed", profiling_name=f"{backend}:all_reduce")
    events = load(tmp_path, [dump([row])] * 3).events
    assert events.select("op", "backend", "device").rows() == [("all_reduce", backend, device)] * 3


def test_a_rank_without_a_dump_is_only_a_suspect(tmp_path):
    [finding] = load(tmp_path, [dump([entry(0, "all_reduce", 1)])] * 2).check().findings
    assert (finding.ranks, finding.suspects, finding.waiting) == ((), (2,), (0, 1))
