"""One call of every communicating op and variant, with the event that it must give."""

import warnings

import torch
import torch.distributed as dist

SIZE = 3


def run_every_op(rank, *, skip=(), ones=torch.ones):
    """Returns the expected fields of this rank's events, in order."""
    expected = []
    if torch.__version__ < "2.13" and ones(1).is_cpu and dist.get_backend() == "gloo":
        skip = {*skip, "alltoall_"}  # which Gloo doesn't have yet

    def expect(variant, op, size_bytes, inputs, outputs, call, **fields):
        if variant not in skip:
            call()
            shapes = {"input_shapes": inputs, "output_shapes": outputs}
            expected.append({"variant": variant, "op": op, "bytes": size_bytes} | shapes | fields)

    def parts():
        return [ones(2) for _ in range(SIZE)]

    def coalesced(collective, pairs):
        with dist._coalescing_manager():
            for output, given in pairs:
                collective(output, given)

    warnings.simplefilter("ignore", FutureWarning)
    listed = [[2]] * SIZE
    is_root = rank == 1
    # fmt: off
    expect("allreduce_", "all_reduce", 24, [[2, 3]], [[2, 3]],
           lambda: dist.all_reduce(ones(2, 3), dist.ReduceOp.MAX), reduce_op="max", dtype="float32")
    expect("allreduce_coalesced_", "all_reduce", 20, [[2], [3]], [[2], [3]],
           lambda: dist.all_reduce_coalesced([ones(2), ones(3)]), reduce_op="sum")
    expect("broadcast_", "broadcast", 16, [[2]], [[2]],
           lambda: dist.broadcast(ones(2, dtype=torch.int64), 2),
           root=2, dtype="int64", reduce_op=None)
    expect("reduce_", "reduce", 8, [[2]], [[2]],
           lambda: dist.reduce(ones(2), 1, dist.ReduceOp.MIN), root=1, reduce_op="min")
    expect("allgather_", "all_gather", 24, [[2]], listed,
           lambda: dist.all_gather(parts(), ones(2)))
    expect("_allgather_base_", "all_gather", 24, [[2]], [[6]],
           lambda: dist.all_gather_into_tensor(ones(6), ones(2)))
    expect("allgather_coalesced_", "all_gather", 24, [[2]], listed,
           lambda: dist.all_gather_coalesced([[part] for part in parts()], [ones(2)]))
    expect("allgather_into_tensor_coalesced_", "all_gather", 36, [[2], [1]], [[6], [3]],
           lambda: coalesced(dist.all_gather_into_tensor, [(ones(6), ones(2)), (ones(3), ones(1))]))
    expect("reduce_scatter_", "reduce_scatter", 24, listed, [[2]],
           lambda: dist.reduce_scatter(ones(2), parts()), reduce_op="sum")
    expect("_reduce_scatter_base_", "reduce_scatter", 24, [[6]], [[2]],
           lambda: dist.reduce_scatter_tensor(ones(2), ones(6)))
    expect("reduce_scatter_tensor_coalesced_", "reduce_scatter", 36, [[6], [3]], [[2], [1]],
           lambda: coalesced(dist.reduce_scatter_tensor, [(ones(2), ones(6)), (ones(1), ones(3))]))
    expect("alltoall_", "all_to_all", 24, listed, listed,
           lambda: dist.all_to_all(parts(), parts()))
    received = [rank + 1] * SIZE
    expect("alltoall_base_", "all_to_all", 4 * max(6, sum(received)), [[6]], [[sum(received)]],
           lambda: dist.all_to_all_single(ones(sum(received)), ones(6), received, [1, 2, 3]),
           input_splits=[1, 2, 3], output_splits=received)
    expect("gather_", "gather", 24, [[2]], listed if is_root else [],
           lambda: dist.gather(ones(2), parts() if is_root else None, 1), root=1)
    expect("scatter_", "scatter", 24, listed if is_root else [], [[2]],
           lambda: dist.scatter(ones(2), parts() if is_root else None, 1), root=1, dtype="float32")
    expect("barrier", "barrier", 0, [], [], dist.barrier, dtype=None)
    expect("monitored_barrier_", "barrier", 0, [], [], dist.monitored_barrier, async_op=False)
    if rank == 0:
        for peer in (1, 2):
            expect("send", "send", 8, [[2]], [[2]],
                   lambda peer=peer: dist.send(ones(2), peer, tag=7), peer=peer, tag=7, seq=1)
    elif rank == 1 or "recv_any_source_" in skip:
        expect("recv_", "recv", 8, [[2]], [[2]],
               lambda: dist.recv(ones(2), 0, tag=7), peer=0, tag=7, seq=1, async_op=False)
    else:
        expect("recv_any_source_", "recv", 8, [[2]], [[2]],
               lambda: dist.recv(ones(2), tag=7), peer=0, tag=7, seq=1)
    # fmt: on
    return expected


def assert_events_match(events, expected):
    assert [event.variant for event in events] == [fields["variant"] for fields in expected]
    for event, fields in zip(events, expected, strict=True):
        assert {name: getattr(event, name) for name in fields} == fields
