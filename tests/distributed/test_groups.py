"""Groups' identities, and numbering that lines up across ranks."""

import contextlib
import gc
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import commlens
from support.ranks import join_world, wait_until


def test_groups_of_a_new_world_are_new_groups(run_job, tmp_path):
    def job(rank):
        for world in range(2):
            # The processes swap ranks.
            join_world(rank ^ world, 2, tmp_path / f"store{world}")
            dist.barrier()
            dist.barrier(dist.new_group())
            dist.destroy_process_group()
        return commlens.events()

    first, second = run_job(job, join=False)
    assert [event.group_id for event in first] == [event.group_id for event in second]
    assert len({event.group_id for event in first}) == 4
    assert [(event.rank, event.seq) for event in first] == [(0, 1), (0, 1), (1, 1), (1, 1)]


def test_a_destroyed_group_is_freed(run_job):
    def job(rank):
        group = dist.new_group()
        dist.barrier(group, async_op=True).wait()
        backend = weakref.ref(group._get_backend(torch.device("cpu")))
        wait_until(lambda: gloo_threads() == 4)  # once each has named itself
        dist.destroy_process_group(group)
        del group
        gc.collect()
        return backend(), wait_until(lambda: gloo_threads() == 2)

    def gloo_threads():
        names = []
        for path in Path("/proc/self/task").glob("*/comm"):
            with contextlib.suppress(OSError):  # it has just ended
                names.append(path.read_text())
        return names.count("pt_gloo_runloop\n")

    assert run_job(job, 1) == [(None, True)]


def test_a_split_of_a_subgroup_has_its_real_members(run_job):
    if not hasattr(dist.distributed_c10d, "_register_pg_in_world"):
        pytest.skip("this torch can't split a group without a GPU")

    def job(rank):
        parent = dist.new_group([1, 2])
        if rank == 0:
            return None
        dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
        options = parent._get_backend(torch.device("cpu")).options
        # Gloo can split, but torch only asks an accelerator's backend to.
        pretended = {
            "is_available": lambda: True,
            "current_accelerator": lambda: torch.device("cpu"),
        }
        with mock.patch.multiple(torch.accelerator, **pretended):
            # Into single ranks: larger parts often hang while they connect, without commlens too.
            child = dist.split_group(parent, [[0], [1]], pg_options=options)
        dist.broadcast(torch.ones(1), group_src=0, group=child)
        return [(event.root, event.group_size) for event in commlens.events()]

    assert run_job(job, 3) == [None, [(1, 1)], [(2, 1)]]


def test_numbers_line_up_after_one_rank_paused(run_job):
    def job(rank):
        def exchange():
            dist.all_reduce(torch.ones(1))
            dist.recv(torch.ones(1)) if rank else dist.send(torch.ones(1), 1)

        if rank == 1:
            commlens.disable()
        enabled = commlens.is_enabled()
        exchange()
        exchange()
        commlens.enable()
        exchange()
        return enabled, [(e.op, e.seq, e.seq_aligned) for e in commlens.events()]

    (enabled, always), (paused, resumed) = run_job(job)
    assert (enabled, paused) == (True, False)
    assert len(always) == 6
    assert always[4:] == [("all_reduce", 3, True), ("send", 3, True)]
    assert resumed == [("all_reduce", 3, True), ("recv", 3, True)]


def test_a_group_used_before_the_import_is_marked(run_job, tmp_path):
    def job(rank):
        if rank == 0:
            import commlens
        used, unused = dist.new_group(group_desc="used"), dist.new_group(group_desc="unused")
        dist.barrier(used)
        import commlens

        for group in (used, unused, dist.new_group(group_desc="new")):
            dist.barrier(group)
        return commlens.events()[-3:]

    early, late = run_job(job, 2, {"COMMLENS_DIR": tmp_path}, import_first=False)
    assert [(e.group_id, e.seq) for e in early] == [(e.group_id, e.seq) for e in late]
    assert [event.seq_aligned for event in early] == [True, True, True]
    assert [event.seq_aligned for event in late] == [False, True, True]
    [warning] = commlens.load(tmp_path).report().warnings
    assert "1 event on rank 1 may not line up" in warning


def test_a_rank_that_missed_a_whole_world_is_marked(run_job, tmp_path):
    def job(rank):
        for world in range(2):
            if rank <= world:
                import commlens  # noqa: F401
            # One name for both stores, as torchrun has one port for both.
            (tmp_path / str(world)).mkdir(exist_ok=True)
            join_world(rank, 2, tmp_path / str(world) / "store")
            dist.barrier()
            dist.destroy_process_group()

    run_job(job, 2, {"COMMLENS_DIR": tmp_path / "records"}, import_first=False, join=False)
    events = commlens.load(tmp_path / "records").events
    assert events.select("rank", "seq_aligned").rows() == [(0, True), (0, True), (1, False)]
