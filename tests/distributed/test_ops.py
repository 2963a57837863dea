"""Each op gives one event, with the right fields."""

import inspect
import re
import threading
from pathlib import Path

import torch
import torch.distributed as dist

import commlens
from support import every_op
from support.cli import ROOT


def test_every_op_under_debug_detail(run_job):
    def job(rank):
        wrapped = type(dist.group.WORLD._get_backend(torch.device("cpu"))).__name__
        coalesced = {"allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_"}
        lacks = coalesced if torch.__version__ < "2.13" else ()  # the wrapper's
        return wrapped, every_op.run_every_op(rank, skip=lacks), commlens.events()

    for wrapped, expected, events in run_job(job, 3, {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}):
        assert wrapped == "_ProcessGroupWrapper"
        every_op.assert_events_match(events, expected)
        assert {(event.backend, event.status) for event in events} == {("gloo", "ok")}


def test_the_table_has_every_communicating_op_of_this_torch(hook_built):
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    communicating = [
        name for name in names if "ProcessGroup" in str(torch._C._get_schema(name, ""))
    ]
    assert len(communicating) >= 20
    assert [
        name
        for name in communicating
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "BackendSelect")
    ] == []


def test_the_forwarding_work_overrides_every_virtual_of_this_torch():
    header = Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d/Work.hpp"
    virtuals = set(re.findall(r"^\s*virtual [^(]*?(\w+)\(", header.read_text(), re.MULTILINE))
    ours = (ROOT / "csrc/hook/forwarding_work.h").read_text()
    assert "wait" in virtuals
    assert virtuals <= set(re.findall(r"(\w+)\([^()]*\)(?: const)? override", ours))


def test_threads_on_several_groups(run_job):
    def job(rank):
        groups = [dist.new_group(group_desc=f"lane{index}") for index in range(3)]

        def work(index):
            for _ in range(50):
                dist.all_reduce(torch.ones(index + 1), group=groups[index])

        threads = [threading.Thread(target=work, args=(index,)) for index in (1, 2)]
        for thread in threads:
            thread.start()
        work(0)
        for thread in threads:
            thread.join()
        return commlens.events()

    for events in run_job(job):
        assert len(events) == 150
        for index in range(3):
            lane = [event for event in events if event.group == f"lane{index}"]
            assert [event.seq for event in lane] == list(range(1, 51))
            assert {event.bytes for event in lane} == {4 * (index + 1)}


def test_long_lists_and_coalescing_on_a_subgroup(run_job):
    def job(rank):
        group = dist.new_group([0, 2], group_desc="ends")
        if rank != 1:
            with dist._coalescing_manager(group):
                line = inspect.currentframe().f_lineno - 1
                for elements in range(1, 41):
                    dist.all_reduce(torch.ones(elements), group=group)
            dist.broadcast(torch.ones(1), src=2, group=group)
            return line, commlens.events()
        return None, commlens.events()

    first, outsider, last = run_job(job, 3)
    assert outsider == (None, [])
    for line, (reduced, broadcast) in (first, last):
        assert reduced.input_shapes == [[elements] for elements in range(1, 41)]
        assert reduced.bytes == 4 * sum(range(1, 41))
        assert (reduced.group, reduced.group_size) == ("ends", 2)
        assert reduced.site == f"{__file__}:{line}"
        assert broadcast.root == 2


def test_batched_ring_of_mixed_dtypes(run_job):
    def job(rank):
        group = dist.new_group([1, 2, 3], group_desc="ring")
        if rank == 0:
            return None
        after, before = rank % 3 + 1, (rank - 2) % 3 + 1
        received = [torch.zeros(3), torch.zeros(5, dtype=torch.int64)]
        ops = []
        for tensor in received:
            ops.append(dist.P2POp(dist.isend, torch.full_like(tensor, rank), after, group))
            ops.append(dist.P2POp(dist.irecv, tensor, before, group))
        works = dist.batch_isend_irecv(ops)
        assert [type(work) for work in works] == [dist.Work] * 4
        assert all(work.wait() for work in works)
        assert all((tensor == before).all() for tensor in received)
        return after, before, commlens.events()

    for after, before, events in run_job(job, 4)[1:]:
        assert [(e.op, e.peer, e.dtype, e.bytes, e.seq) for e in events] == [
            ("send", after, "float32", 12, 1),
            ("recv", before, "float32", 12, 1),
            ("send", after, "int64", 40, 2),
            ("recv", before, "int64", 40, 2),
        ]
        assert {(e.group, e.status, e.async_op) for e in events} == {("ring", "ok", True)}


def test_sparse_tensors_objects_and_inference_mode(run_job):
    def job(rank):
        dist.all_reduce(torch.sparse_coo_tensor([[1, 5]], [1.0, 2.0], (1000,)))
        with torch.inference_mode():
            dist.all_reduce(torch.ones(2, dtype=torch.bfloat16))
        dist.broadcast_object_list([{"a": 1}])
        return commlens.events()

    sparse, inferred, *pickled = run_job(job)[0]
    assert (sparse.input_shapes, sparse.bytes) == ([[1000]], 2 * 4 + 2 * 8)
    assert (inferred.dtype, inferred.bytes) == ("bfloat16", 4)
    assert [event.op for event in pickled] == ["broadcast", "broadcast"]


def test_a_backend_that_we_cannot_follow_gives_launch_events(run_job):
    def job(rank):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=5, world_size=100_000, store=FakeStore())
        group = dist.new_group([7, 5, 9])
        dist.broadcast(torch.ones(4), src=9, group=group)
        return commlens.events()

    [[event]] = run_job(job, 1, join=False)
    assert (event.backend, event.rank, event.root, event.group_size) == ("fake", 5, 9, 3)
    assert (event.timing, event.status) == ("launch", "ok")
    assert (event.start_ns, event.end_ns, event.blocked_start_ns) == (None, None, None)


def test_calls_from_one_line_are_told_apart_by_any_argument(run_job):
    def job(rank):
        other = dist.new_group(group_desc="other")
        plain = {"shape": (2, 3), "dtype": torch.float32, "dst": 0, "group": None}
        changes = [{}, {"shape": (3, 2)}, {"shape": (6,)}, {"dtype": torch.int32}, {"dst": 1}]
        changes += [{"op": dist.ReduceOp.MAX}, {"group": other}, {"async_op": True}]
        for inference in (False, True):  # in which ops reach the hook unboxed
            with torch.inference_mode(inference):
                for change in changes:
                    options = plain | change
                    tensor = torch.zeros(options.pop("shape"), dtype=options.pop("dtype"))
                    if work := dist.reduce(tensor, **options):
                        work.wait()
                for sent in (1, 2):
                    splits = [sent, 3 - sent]
                    taken = [splits[rank]] * 2
                    dist.all_to_all_single(torch.zeros(sum(taken)), torch.zeros(3), taken, splits)
                for tag in (0, 1):
                    (dist.recv if rank else dist.send)(torch.zeros(1), 1 - rank, tag=tag)
        return commlens.events()

    names = [
        "input_shapes",
        "dtype",
        "root",
        "reduce_op",
        "group",
        "async_op",
        "input_splits",
        "tag",
    ]
    calls = [str([getattr(event, name) for name in names]) for event in run_job(job, 2)[0]]
    assert len(set(calls[:12])) == 12 and calls[12:] == calls[:12]
