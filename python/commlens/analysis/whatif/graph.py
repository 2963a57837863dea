"""The graph of some steps: each rank's actions, and what each op needs before it can end."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from commlens.analysis.arrays import (
    Flags,
    Floats,
    Groups,
    Integers,
    latest_earlier,
    only,
    stable_order,
)
from commlens.analysis.causes.spans import NEVER_NS
from commlens.analysis.timeline.building import Timeline
from commlens.analysis.whatif.actions import Actions, free_ns_of
from commlens.analysis.whatif.sampling import Sample

_SAME_KERNEL_S = 1e-4  # a trace gives the ops of one kernel ends that are this close
_ROWS = ("launch", "operation", "needs", "behind", "follows")


@dataclass(frozen=True)
class StepGraph:
    """The actions of some steps and their dependencies, as the simulator takes them.

    The rows are by span of steps, process and time. A column that names another row names its own
    where there is none. docs/reference/report.md has a worked example.
    """

    block: Integers  # as in `Sample`
    step: Integers  # this and the next four as in `Actions`
    process_index: Integers
    launches: Flags
    waits: Flags
    work_s: Floats
    origin_s: Floats  # when its block began, on its window's clock
    free_since: Floats  # these two as in `Actions`, but from `origin_s`
    until: Floats
    wait_from_s: Floats  # when the wait that ends here began, likewise; NaN for other rows
    free_ns: Integers  # `free_since` on the rank's own clock, as its samples are
    launch: Integers  # the row that launched the op that this one waits for
    lag_s: Floats  # from when the rank and the op are both ready until the rank goes on
    exposed_s: Floats  # how much of the wait was for the transfer
    # The rest describe the op of a row that launches.
    call: Integers
    peer: Integers
    bytes: Integers
    matched: Flags
    estimated: Flags  # the wait for it was not seen
    bucket: Flags  # it is waited for through its future, as DDP's buckets are
    forward: Integers  # how many forward passes DDP or FSDP had begun, or -1
    launch_ns: Integers  # when the host launched an op that a GPU runs later, or else NEVER_NS
    ready_s: Floats  # from `origin_s`, when its own rank was ready for it
    arrival_s: Floats  # and when all that it needs were; NaN if those are not on record
    operation: Integers  # the first row that launches the same op
    needs: Integers  # the last row that had launched it when it ended here
    needs_all: Flags  # that was the last of all, so the op needs every one of them
    behind: Integers  # the op of its group that it queues behind
    follows: Integers  # the op that its side stream waits for
    follows_s: Floats  # from that one's end until this one is ready
    transfer_s: Floats  # from when all that is there until it ends
    # The least time that it took on any rank, which tells its transfer without comparing clocks.
    # NaN if it is not on record on all ranks.
    least_s: Floats
    is_bound: Flags  # the rank that came last saw it end only later, so it may have taken less

    def __len__(self) -> int:
        return len(self.step)

    def runs_on_gpu(self, rows: Integers) -> bool:
        return bool((self.launch_ns[rows] != NEVER_NS).any())

    @classmethod
    def concatenate(cls, graphs: Sequence["StepGraph"]) -> "StepGraph":
        lengths = [len(graph) for graph in graphs]
        shift = np.repeat(np.cumsum(lengths) - lengths, lengths)
        columns = {
            field.name: np.concatenate([getattr(graph, field.name) for graph in graphs])
            for field in dataclasses.fields(cls)
        }
        return cls(**columns | {name: columns[name] + shift for name in _ROWS})


def graph_of(
    timeline: Timeline, actions: Actions, sample: Sample, processes: Integers
) -> StepGraph:
    """The graph of the sample's steps on some processes."""
    wanted = np.isin(actions.step, sample.steps) & np.isin(actions.process_index, processes)
    actions = Actions._make(column[wanted] for column in actions)
    ops, event, here = timeline.ops, actions.event, np.arange(wanted.sum())
    events, times, transfers, matches = ops.events, ops.times, ops.transfers, ops.matches
    block = sample.block[sample.steps.searchsorted(actions.step)]
    # An op is tied only to launches in its own block. What it needs outside keeps its time.
    launch_row = np.full(len(ops) + 1, -1)
    launch_row[event[actions.launches]] = here[actions.launches]

    def row_of(events: Integers) -> Integers:
        rows = launch_row[events]
        return np.where((rows >= 0) & (block[rows] == block), rows, here)

    linked, begin, started = matches.linked[event], times.ready[event], times.begin[event]
    tied, match = linked & actions.launches, matches.operations.ids[event]
    operations = Groups.of(block, np.where(tied, match, -1 - here))
    last = operations.argmax(begin)[operations.ids]
    needs = np.where(tied, row_of(transfers.late[event]), here)
    # The last to start may only have been the last to get to the head of its queue.
    started_last = started[needs] == operations.max(started)[operations.ids]
    needs = np.where(tied & started_last, last, needs)
    arrival = begin[needs]

    estimated = (events.unwatched & np.isnan(times.blocked_start))[event]
    waited, forward, launch_ns = (
        events.columns[name].take(event) for name in ("waited", "forward", "launch_ns")
    )
    bucket = estimated | (events.future_taken[event] & waited.valid)
    end, behind = _queue(timeline, actions, block, bucket)
    seen_late, seen_end = transfers.seen_late[event], end
    end = np.where(seen_late, arrival, end)
    batched = _batched(actions.process_index, begin, arrival, end, tied & events.is_message[event])
    queued = np.where(behind != here, end[behind], -np.inf)
    whole = operations.sizes[operations.ids] == matches.operations.sizes[match]
    own_s = seen_end - np.maximum(np.where(batched > arrival, batched, begin), queued)
    own_s = np.where(tied & whole & (needs == last), own_s, np.inf)
    told = np.isfinite(own_s[last]) & matches.matched[event]
    follows = row_of(timeline.actors.follows[event])
    follows = np.where(tied & tied[follows] & (follows < here), follows, here)

    launch = row_of(event)
    inside = actions.waits & actions.launches[launch]
    waited_from = np.maximum(actions.free_since + actions.work_s, timeline.waits.from_s[event])
    ended = np.where(inside, np.maximum(end[launch], waited_from), waited_from)
    in_transfer_s = (ended - np.maximum(arrival[launch], waited_from)).clip(0)
    blocks = Groups.of(block)
    origin_s = blocks.min(actions.free_since)[blocks.ids]
    call = events.call[event]
    on_gpu = (events.calls.synchronizes & ~events.calls.on_host)[call]
    return StepGraph(
        block=block,
        step=actions.step,
        process_index=actions.process_index,
        launches=actions.launches,
        waits=actions.waits,
        work_s=actions.work_s,
        origin_s=origin_s,
        free_since=actions.free_since - origin_s,
        until=actions.until - origin_s,
        wait_from_s=only(actions.waits, timeline.waits.from_s[event] - origin_s),
        free_ns=free_ns_of(ops, actions),
        launch=launch,
        lag_s=np.where(actions.waits & linked, np.maximum(actions.until - ended, 0), 0),
        exposed_s=np.where(inside & linked & whole[launch], in_transfer_s, 0),
        call=call,
        peer=events.peer[event],
        bytes=transfers.bytes[event],
        matched=matches.matched[event],
        estimated=estimated,
        bucket=bucket,
        forward=np.where(forward.valid, forward.values, -1),
        launch_ns=np.where(on_gpu, launch_ns.values, NEVER_NS),
        ready_s=begin - origin_s,
        arrival_s=np.where(tied & whole, batched - origin_s, np.nan),
        operation=operations.firsts[operations.ids],
        needs=needs,
        needs_all=needs == last,
        behind=behind,
        follows=follows,
        follows_s=(begin - end[follows]).clip(0),
        # Without its peers an op's time is unknown, and the replay's error shows what that leaves.
        transfer_s=np.where(tied, np.maximum(end - np.maximum(batched, queued), 0), 0),
        least_s=np.where(told, operations.min(own_s)[operations.ids].clip(0), np.nan),
        is_bound=seen_late[last],
    )


def _queue(
    timeline: Timeline, actions: Actions, block: Integers, bucket: Flags
) -> tuple[Floats, Integers]:
    """When each op ended, and the asynchronous op of its group that it had to follow."""
    ops, event = timeline.ops, actions.event
    end, behind = ops.times.end[event], np.arange(len(event))
    queues = actions.launches & (ops.matches.linked & ~ops.events.is_message)[event]
    rows = np.flatnonzero(queues & ~ops.transfers.seen_late[event])
    group = ops.events.calls.group[ops.events.call[event[rows]]]
    queue = Groups.of(actions.process_index[rows], block[rows], group).ids
    order = stable_order(queue)
    rows, queue = rows[order], queue[order]
    # DDP waits for all its buckets at once, so one that overtakes another gains nothing.
    buckets = rows[bucket[rows]]
    end[buckets] = np.maximum(end[buckets], latest_earlier(queue[bucket[rows]], end[buckets]))
    follows = (queue[1:] == queue[:-1]) & (end[rows[1:]] >= end[rows[:-1]])
    follows &= ~actions.waits[rows[:-1]]
    behind[rows[1:][follows]] = rows[:-1][follows]
    return end, behind


def _batched(
    process_index: Integers, begin: Floats, arrival: Floats, end: Floats, messages: Flags
) -> Floats:
    """The sends and recvs of a batch are one kernel, and each seems to last until all have come."""
    rows, arrival = np.flatnonzero(messages), arrival.copy()
    apart = ~(np.abs(np.diff(end[rows], prepend=np.nan)) < _SAME_KERNEL_S)
    apart |= np.diff(process_index[rows], prepend=-1) != 0
    apart |= begin[rows] >= np.roll(end[rows], 1)
    batches = Groups(np.cumsum(apart) - 1, int(apart.sum()))
    arrival[rows] = batches.max(arrival[rows])[batches.ids]
    return arrival
