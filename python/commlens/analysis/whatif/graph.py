"""The graph of some steps: each rank's actions, and what each op needs before it can end."""

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Floats, Groups, Integers, latest_earlier, stable_order
from commlens.analysis.timeline.building import Timeline
from commlens.analysis.whatif.actions import Actions
from commlens.analysis.whatif.sampling import Sample

_TOGETHER_S = 1e-4
NEVER_NS = 2**63 - 1

Graph = pl.DataFrame
"""A row per action, by span, process and time. docs/reference/report.md has a worked example.

A column that refers to another row holds the distance to it, so graphs can be concatenated.

block, step, process_index, launches, waits, work_s: as in `Sample` and `Actions`.
free_since, until: recorded times, from the block's start.
free_ns: `free_since` on the rank's own clock, as its samples are.
launch: the row that launched the op that this one waits for.
lag_s: from when the rank and the op are both ready until the rank goes on.
exposed_s: how much of the wait was for the transfer.

On a row that launches:
call, peer, bytes, unseen (the wait for it is an estimate), matched.
bucket: it is waited for through its future, as DDP's are.
forward: how many passes DDP or FSDP had begun, or -1.
launch_ns: when the host launched an op that a GPU runs later, and NEVER_NS for any other.
least_s: the least time that the op took on any rank, which tells its transfer without comparing
    clocks. NaN if the rank that came last did not see it end.
operation: the first row that launches the same op.
needs: the last row that had launched it when it ended here. If that is the `last` of all, the op
    needs every one of them.
behind: the op that it queues behind, or 0.
transfer_s: from when all that is there until it ends.
"""


def graph_of(
    timeline: Timeline, actions: Actions, sample: Sample, process_indices: Integers
) -> Graph:
    wanted = np.isin(actions.step, sample.steps) & np.isin(actions.process_index, process_indices)
    actions = Actions._make(column[wanted] for column in actions)
    event, here = actions.event, np.arange(wanted.sum())
    block = sample.block[sample.steps.searchsorted(actions.step)]
    # An op is tied only to launches in its own block. What it needs outside keeps its time.
    launch_row = np.full(len(timeline.ops.events) + 1, -1)
    launch_row[event[actions.launches]] = here[actions.launches]

    def row_of(events: Integers) -> Integers:
        rows = launch_row[events]
        return np.where((rows >= 0) & (block[rows] == block), rows, here)

    transfers, times, blocking = timeline.ops.transfers, timeline.ops.times, timeline.waits
    linked, begin = timeline.ops.matches.linked[event], times.ready[event]
    tied = linked & actions.launches
    operations = Groups.of(
        block, np.where(tied, timeline.ops.matches.operations.ids[event], -1 - here)
    )
    last = operations.argmax(begin)[operations.ids]
    needs = np.where(tied, row_of(transfers.late[event]), here)
    # The last to start may only have been the last to get to the head of its queue.
    started = times.begin[event]
    needs = np.where(
        tied & (started[needs] == operations.max(started)[operations.ids]), last, needs
    )
    arrival = begin[needs]

    unseen = (timeline.ops.events.unwatched & np.isnan(times.blocked_start))[event]
    waited, forward = (
        timeline.ops.events.columns[name].take(event) for name in ("waited", "forward")
    )
    bucket = unseen | (timeline.ops.events.future_taken[event] & waited.valid)
    end, behind = _queue(timeline, actions, block, bucket)
    seen_late = transfers.seen_late[event]
    end = np.where(seen_late, arrival, end)
    batched = _batched(
        actions.process_index, begin, arrival, end, tied & timeline.ops.events.is_message[event]
    )
    queued = np.where(behind, end[here + behind], -np.inf)
    ready = np.maximum(batched, queued)
    whole = (
        operations.sizes[operations.ids]
        == timeline.ops.matches.operations.sizes[timeline.ops.matches.operations.ids[event]]
    )
    own_s = end - np.maximum(np.where(batched > arrival, batched, begin), queued)
    own_s = np.where(whole & (needs == last) & ~seen_late, own_s, np.inf)
    told = np.isfinite(own_s[last]) & timeline.ops.matches.matched[event]
    # Without its peers an op's time is unknown, and the replay's error shows what that leaves out.
    transfer_s = np.where(tied, np.maximum(end - ready, 0), 0)

    launch = row_of(event)
    inside = actions.waits & actions.launches[launch]
    waited_from = np.maximum(actions.free_since + actions.work_s, blocking.held_from[event])
    ended = np.where(inside, np.maximum(end[launch], waited_from), waited_from)
    lag_s = np.where(actions.waits & linked, np.maximum(actions.until - ended, 0), 0)
    exposed_s = np.where(
        inside & linked & whole[launch], ended - np.maximum(arrival[launch], waited_from), 0
    )
    blocks = Groups.of(block)
    origin = blocks.min(actions.free_since)[blocks.ids]
    launch_ns, start = (
        timeline.ops.events.columns[name].take(event) for name in ("launch_ns", "start_ns")
    )
    before_ns = np.nan_to_num(1e9 * (started - actions.free_since), posinf=0, neginf=0).astype(
        np.int64
    )
    calls, call = timeline.ops.events.calls, timeline.ops.events.call[event]
    return pl.DataFrame(
        {
            "block": block,
            **{
                name: getattr(actions, name)
                for name in ("step", "process_index", "launches", "work_s")
            },
            "waits": actions.waits,
            "free_since": actions.free_since - origin,
            "until": actions.until - origin,
            "free_ns": np.where(start.valid, start.values, launch_ns.values) - before_ns,
            "launch_ns": np.where(
                (calls.synchronizes & ~calls.on_host)[call], launch_ns.values, NEVER_NS
            ),
            "launch": launch - here,
            "lag_s": lag_s,
            "exposed_s": np.maximum(exposed_s, 0),
            "call": call,
            "peer": timeline.ops.events.peer[event],
            "bytes": transfers.bytes[event],
            "unseen": unseen,
            "bucket": bucket,
            "forward": np.where(forward.valid, forward.values, -1),
            "least_s": np.where(told, np.maximum(operations.min(own_s)[operations.ids], 0), np.nan),
            "matched": timeline.ops.matches.matched[event],
            "operation": operations.firsts[operations.ids] - here,
            "needs": needs - here,
            "last": needs == last,
            "behind": behind,
            "transfer_s": transfer_s,
        }
    )


def _queue(
    timeline: Timeline, actions: Actions, block: Integers, bucket: Flags
) -> tuple[Floats, Integers]:
    """When each op ended, and how far back the asynchronous one is that it had to follow."""
    events, event = timeline.ops.events, actions.event
    end, behind = timeline.ops.times.end[event], np.zeros(len(event), np.int64)
    queues = actions.launches & (timeline.ops.matches.linked & ~events.is_message)[event]
    rows = np.flatnonzero(queues & ~timeline.ops.transfers.seen_late[event])
    sequence_key = Groups.of(
        actions.process_index[rows], block[rows], events.calls.group[events.call[event[rows]]]
    )
    order = stable_order(sequence_key.ids)
    rows, lane_ids = rows[order], sequence_key.ids[order]
    # DDP waits for all its buckets at once, so one that overtakes another gains nothing.
    buckets = bucket[rows]
    end[rows[buckets]] = np.maximum(
        end[rows[buckets]], latest_earlier(lane_ids[buckets], end[rows[buckets]])
    )
    follows = (lane_ids[1:] == lane_ids[:-1]) & (end[rows[1:]] >= end[rows[:-1]])
    follows &= ~actions.waits[rows[:-1]]
    behind[rows[1:][follows]] = -np.diff(rows)[follows]
    return end, behind


def _batched(
    process_index: Integers, begin: Floats, arrival: Floats, end: Floats, messages: Flags
) -> Floats:
    """The sends and recvs of a batch are one kernel, and each seems to last until all have come."""
    rows, arrival = np.flatnonzero(messages), arrival.copy()
    apart = ~(np.abs(np.diff(end[rows], prepend=np.nan)) < _TOGETHER_S)
    apart |= (np.diff(process_index[rows], prepend=-1) != 0) | (
        begin[rows] >= np.roll(end[rows], 1)
    )
    batches = Groups(np.cumsum(apart) - 1, int(apart.sum()))
    arrival[rows] = batches.max(arrival[rows])[batches.ids]
    return arrival
