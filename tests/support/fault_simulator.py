"""Runs the programs of a simulated job, some of them with a fault, until nothing can move.

Every op blocks, and ends when all its members have reached it. The records are the real writer's.
"""

import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from support import native

FAULTS = ("hang", "kill", "raise", "stall", "reduce_op", "dtype", "shape", "skip", "swap")
# These need a history, or the whole group's part in them, and so are drawn one to a job.
DESYNCS = ("expert", "expert_on_most", "extra", "cross", "dtype_on_most", "threads")
SET_UP_FAULTS = ("never_comes", "world_size", "twin", "members")
_START_NS = 1000 * 10**9


@dataclass(frozen=True)
class Op:
    op: str
    group: str
    members: tuple[int, ...]
    line: int
    peer: int = -1
    elements: int = 4
    dtype: str = "float32"
    reduce_op: str | None = None
    thread: str = "MainThread"
    fault: str | None = None  # that strikes just before it, or in it


@dataclass
class Ran:
    op: Op
    seq: int
    start_s: float
    end_s: float | None = None
    error: str | None = None


@dataclass
class Outcome:
    ran: list[list[Ran]]
    gone_s: dict[int, tuple[float, int | None]] = field(default_factory=dict)  # and the exit status

    @property
    def last_s(self):
        times_s = (ran.end_s or ran.start_s for each in self.ran for ran in each[-1:])
        return max([*times_s, *(gone_s for gone_s, _ in self.gone_s.values())])


def programs(pp, dp, tp, faults, faulty_step, experts):
    """`faults` gives a rank's fault, by rank."""
    grid = np.arange(pp * dp * tp).reshape(pp, dp, tp)
    everyone = tuple(range(grid.size))
    for (stage, replica, shard), rank in np.ndenumerate(grid):
        shards, replicas, stages = (
            tuple(ranks.tolist())
            for ranks in (grid[stage, replica], grid[stage, :, shard], grid[:, replica, shard])
        )
        step = [
            Op("all_reduce", "tp", shards, 10, reduce_op="sum"),
            Op("all_reduce", "tp", shards, 11, reduce_op="sum"),
            *[Op("all_reduce", "tp", shards, 13, elements=8, reduce_op="sum")] * experts,
            Op("all_gather", "tp_sp", shards, 12),
            *[Op("recv", "pp", stages, 20, stages[stage - 1])] * (stage > 0),
            *(Op("send", "pp", stages, 21, later) for later in stages[stage + 1 : stage + 2]),
            Op("all_reduce", "dp", replicas, 30, reduce_op="sum"),
            Op("barrier", "default", everyone, 40),
        ]
        faulty = _with_fault(step, faults.get(int(rank)))
        if any(faults.get(shard) == "threads" for shard in shards):
            step[1] = replace(step[1], thread="saver")
            faulty = [*step[1::-1], *step[2:]] if int(rank) in faults else step
        yield step * faulty_step + faulty + step


def _with_fault(step, fault):
    first, second, third, *rest = step
    changes = {"reduce_op": {"reduce_op": "max"}, "dtype": {"dtype": "int32"}}
    changes["shape"] = {"elements": 5}
    if fault == "skip":
        return [second, third, *rest]
    if fault == "expert":
        return [first, second, *rest]
    if fault == "extra":
        return [
            first,
            replace(first, op="broadcast", line=99, reduce_op=None),
            second,
            third,
            *rest,
        ]
    if fault == "cross":
        return [second, first, third, *rest]
    if fault == "swap":
        return [first, third, second, *rest]
    return [replace(first, fault=fault, **changes.get(fault, {})), second, third, *rest]


def simulate(pp, dp, tp, faults, seed=0, pause_s=0, faulty_step=2, experts=0):
    """With `pause_s`, rank 0 is that late once."""
    jitter = random.Random(seed)
    todo = list(programs(pp, dp, tp, faults, faulty_step, experts))
    outcome = Outcome([[] for _ in todo])
    counts, meetings = Counter(), defaultdict(dict)
    ready = [(rank, jitter.uniform(0, 0.2)) for rank in range(len(todo))]
    while ready:
        rank, now_s = ready.pop()
        position = len(outcome.ran[rank])
        if position == len(todo[rank]):
            outcome.gone_s[rank] = now_s + jitter.uniform(0.1, 0.3), 0
            continue
        op = todo[rank][position]
        if op.fault in ("kill", "raise"):
            outcome.gone_s[rank] = now_s, (1 if op.fault == "raise" else None)
        if op.fault in ("hang", "kill", "raise"):
            continue
        now_s += jitter.uniform(0.005, 0.02) + pause_s * (rank == 0 and position == 8)
        ends = {"send": (rank, op.peer), "recv": (op.peer, rank)}.get(op.op)
        sequence_key = (op.group, op.members[0], ends)
        counts[sequence_key, rank] += 1
        outcome.ran[rank].append(ran := Ran(op, counts[sequence_key, rank], now_s))
        meeting = meetings[sequence_key, ran.seq]
        meeting[rank] = ran
        whole = len(meeting) == len(ends or op.members)
        if (
            whole
            and len({(each.op.elements, each.op.op == "broadcast") for each in meeting.values()})
            == 1
        ):
            end_s = max(each.start_s for each in meeting.values()) + 0.001
            for member, each in meeting.items():
                if each.op.fault != "stall":
                    each.end_s = end_s + jitter.uniform(0, 1e-4)
                    ready.append((member, each.end_s))
    return outcome


def end_like_a_launcher(outcome, after_s, ranks_per_host=8, seed=0):
    """Each host's launcher kills all that are left, a while after the last move."""
    jitter = random.Random(seed)
    crashes_s = {rank: gone_s for rank, (gone_s, code) in outcome.gone_s.items() if code != 0}
    last_s = outcome.last_s
    for first in range(0, len(outcome.ran), ranks_per_host):
        host = range(first, min(first + ranks_per_host, len(outcome.ran)))
        sweep_s = last_s + after_s + jitter.uniform(0, 0.5) * bool(crashes_s)
        for rank in host:
            outcome.gone_s.setdefault(rank, (sweep_s + jitter.uniform(0, 0.005), None))


def time_out(outcome, timeout_s):
    """Every wait times out, and its rank exits."""
    for rank, each in enumerate(outcome.ran):
        if rank not in outcome.gone_s and each and each[-1].end_s is None:
            each[-1].end_s = each[-1].start_s + timeout_s
            each[
                -1
            ].error = f"Timed out waiting {timeout_s * 1000}ms for recv operation to complete"
            outcome.gone_s[rank] = each[-1].end_s + 0.3, 1


def write(outcome, writers, directory, read_s, max_offset_s=0, ranks_per_host=8, stacks=True):
    """`read_s(rank)` is when its record is read."""
    offsets = random.Random(0)
    size, now_ns = len(outcome.ran), time.time_ns()
    for rank, events in enumerate(outcome.ran):
        if rank % ranks_per_host == 0:
            offset_ns = int(offsets.uniform(0, max_offset_s) * 1e9)
            wall_error_ns = int(offsets.uniform(0, min(max_offset_s, 20)) * 1e9)

        def local_ns(true_s, offset_ns=offset_ns):
            return _START_NS + offset_ns + int(true_s * 1e9)

        gone_s, exit_code = outcome.gone_s.get(rank, (float("inf"), None))
        seen_s = min(gone_s, read_s(rank))
        alive = seen_s < gone_s
        identity = native.on_this_host(alive=alive) | {"host": f"host-{rank // ranks_per_host}"}
        writer = writers.open(
            directory, rank=rank, world_size=size, time_namespace_offset_ns=offset_ns, **identity
        )
        for ran in events:
            op = ran.op
            if ran.start_s > seen_s:
                break
            ticket = writer.begin(
                op.op,
                group=op.group,
                members=op.members,
                shape=(op.elements,),
                size_bytes=4 * op.elements,
                site=f"train.py:{op.line}",
                launch_ns=local_ns(ran.start_s),
                seq=ran.seq,
                peer=op.peer,
                dtype=op.dtype,
                reduce_op=op.reduce_op,
                thread=op.thread if stacks else None,
            )
            if ran.end_s is not None and ran.end_s <= seen_s:
                writer.end(ticket, local_ns(ran.end_s), ran.error, local_ns(ran.start_s))
        beat_s = seen_s - offsets.uniform(0, 0.01) * (alive or exit_code is None)
        unix_offset_ns = now_ns + wall_error_ns - local_ns(0)
        writer.leave(local_ns(beat_s), None if alive else exit_code, unix_offset_ns)


def write_set_up(writers, directory, size, fault, rank, ending):
    """A job that hangs while it makes its groups. Returns the ranks at fault."""
    now_ns, other = time.time_ns(), (rank + 1) % size
    for process in range(size):
        odd = fault if process == rank else None
        if odd == "never_comes":
            continue
        world_size = size + (odd == "world_size")
        identity = native.on_this_host(alive=ending == "running")
        writer = writers.open(
            directory, rank=other if odd == "twin" else process, world_size=world_size, **identity
        )
        ticket = writer.set_up("init_process_group", _START_NS)
        if fault == "members":
            writer.end_set_up(ticket, _START_NS + 1)
            members = sorted([rank, other]) if odd else list(range(size))
            ticket = writer.set_up("new_group", _START_NS + 2, members, place=1)
        seen_ns = _START_NS + 60 * 10**9
        if ending == "timed out":
            writer.end_set_up(ticket, seen_ns, "DistStoreError: Timed out after 60 seconds")
        writer.leave(seen_ns, 1 if ending == "timed out" else None, now_ns - _START_NS)
    return {"twin": {other}, "members": set(range(size))}.get(fault, {rank})
