"""The wait-for graph. An actor waits in a pending op, which waits for the actors that owe it.

With ops as nodes of their own, a collective of n ranks takes n edges, and not n squared.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import polars as pl

from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.hangs.waits import Actor, Wait
from commlens.analysis.timeline.open_waits import STREAM
from commlens.tables.process import ProcessState


@dataclass(eq=False)
class PendingOp:
    """A collective or a message that has not finished everywhere, and where its members are."""

    row: Row  # of the first rank found waiting in it
    waits: list[Wait] = field(default_factory=list)
    inside: dict[int, Row] = field(default_factory=dict)  # who has launched it, and not finished
    finished: list[int] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)
    hidden: list[int] = field(default_factory=list)  # who may have launched it, unrecorded
    blocked_on: list[Actor] = field(default_factory=list)
    numbered: bool = True  # otherwise its other members can't be found

    @property
    def waiters(self) -> list[int]:
        return [wait.actor.rank for wait in self.waits]


Node = Actor | PendingOp


class Graph:
    """Who waits for whom. `op_of` has the op that each blocked actor waits in."""

    def __init__(self, job: Job, waits: Mapping[Actor, Wait], dead: Iterable[int]) -> None:
        """The `dead` ranks wait for nobody."""
        self._job, self._dead = job, set(dead)
        self._waits = {actor: wait for actor, wait in waits.items() if actor.rank not in self._dead}
        self._ops: dict[Hashable, PendingOp] = {}
        self.op_of: dict[Actor, PendingOp] = {}
        if not self._waits:
            return
        self._read_ops([row for wait in self._waits.values() for row in (wait.row, *wait.messages)])
        reached = [wait for wait in self._waits.values() if wait.is_reached]
        self.op_of = {wait.actor: self._pending_op(wait.row) for wait in reached}
        self._follow_messages([wait for wait in reached if wait.messages])
        for pending in self.pending_ops:
            if not pending.blocked_on and not pending.finished:
                pending.blocked_on = [self._owing(pending, rank) for rank in pending.hidden]
            if pending.row.any_peer:
                # Any one peer would do, and those who wait themselves can't be it.
                free = [actor for actor in pending.blocked_on if actor not in self.op_of]
                others = [a for a in pending.blocked_on if self.op_of.get(a) is not pending]
                pending.blocked_on = free or others
        # An actor that holds up the op that it is in, as a stopped one does, is no waiter there.
        for pending in self.pending_ops:
            for actor in pending.blocked_on:
                if self.op_of.get(actor) is pending:
                    del self.op_of[actor]
        for actor, pending in self.op_of.items():
            pending.waits.append(waits[actor])

    @property
    def pending_ops(self) -> list[PendingOp]:
        """The ops that some actor waits in."""
        return list(dict.fromkeys(self.op_of.values()))

    @cached_property
    def blocks(self) -> dict[Actor, list[PendingOp]]:
        """By actor, the pending ops that wait for it."""
        pending_ops: dict[Actor, list[PendingOp]] = {}
        for pending in self.pending_ops:
            for actor in pending.blocked_on:
                pending_ops.setdefault(actor, []).append(pending)
        return pending_ops

    def actors_of(self, ranks: Iterable[int]) -> list[Actor]:
        """Those of these ranks that some op waits for."""
        wanted = set(ranks)
        return [actor for actor in self.blocks if actor.rank in wanted]

    def held_up_by(self, nodes: Iterable[Node]) -> list[Wait]:
        """The waits that lead to these nodes, directly or not, with the nearest first."""
        if not self.op_of:
            return []
        starts: set[Node] = set()
        for node in nodes:
            if node in self._digraph:
                starts.add(node)
            elif isinstance(node, Actor):
                starts.update(self.blocks.get(node, ()))
        layers = list(_networkx().bfs_layers(self._digraph.reverse(copy=False), list(starts)))[1:]
        actors = (sorted(node for node in layer if isinstance(node, Actor)) for layer in layers)
        return [self._waits[actor] for layer in actors for actor in layer]

    def deadlock_components(self) -> Iterator[list[Node]]:
        """The largest sets of nodes that all wait for each other."""
        order = {node: index for index, node in enumerate(self._digraph)}
        for component in _networkx().strongly_connected_components(self._digraph):
            if len(component) > 1:
                yield sorted(component, key=order.__getitem__)

    def shortest_cycle(self, actor: Actor) -> list[Actor]:
        """Takes an actor of a deadlock component, with which the cycle then begins."""
        path = _networkx().shortest_path(self._digraph, self.op_of[actor], actor)
        return [actor, *path[1:-1:2]]

    def was_seen(self, cycle: list[Actor]) -> bool:
        """Whether every actor in a cycle was seen to be blocked.

        A host that has run ahead was not. That matters only where another host waits for it, since
        whatever it launches on the GPU queues up behind its blocked stream.
        """
        for actor, awaited in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
            wait, is_launched = self._waits[actor], awaited.rank in self.op_of[actor].inside
            if awaited.is_stream and not (is_launched or actor.is_stream):
                return False
            # A pool's other threads may yet run the ops that these ones wait for.
            if not wait.is_seen or self._job.is_in_background(wait.row):
                return False
        return True

    @cached_property
    def _digraph(self) -> Any:
        """It leaves out the actors that wait for nobody, which can be most of a large job's."""
        graph = _networkx().DiGraph()
        graph.add_edges_from(self.op_of.items())
        for pending in self.pending_ops:
            graph.add_edges_from(
                (pending, actor) for actor in pending.blocked_on if actor in self.op_of
            )
        return graph

    def _read_ops(self, rows: list[Row]) -> None:
        """Finds the other ranks' parts in these ops."""
        job = self._job
        wanted = job.events[[row.position for row in rows]].select("sequence_key", "seq").unique()
        same = job.events.join(wanted, on=wanted.columns, how="semi", nulls_equal=True)
        # Nobody saw an untimed op end, except the watchdog that wrote a dump.
        launched = (pl.col("timing") == "launch") & pl.col("seq").is_not_null()
        same = same.filter((pl.col("status") != "ok") | (launched & pl.col("times_exact")))
        self._unfinished = {
            (row.sequence_key, row.seq, row.rank): row
            for row in job.rows(same.sort("index").reverse())
        }
        any_source = job.events.filter("message", pl.col("peer").is_null(), status="pending")
        self._listening = {(row.group_id, row.tag, row.rank) for row in job.rows(any_source)}
        self._last_threads = job.last_threads(wanted["sequence_key"])

    def _follow_messages(self, waits: list[Wait]) -> None:
        """Moves each actor that waits for several ops at once to the first that lacks a peer.

        The ops that have all their ranks then wait for that actor, which may move their waiters.
        """
        while waits:
            held: list[tuple[PendingOp, Actor]] = []
            unmoved = []
            for wait in waits:
                own, *_ = ops = [self._pending_op(row) for row in (wait.row, *wait.messages)]
                if own.finished and not own.row.is_message:
                    continue
                lacking = (each for each in ops if set(each.blocked_on) - {wait.actor})
                if not (first := own if own.blocked_on else next(lacking, None)):
                    unmoved.append(wait)
                    continue
                self.op_of[wait.actor] = first
                behind = ops if wait.is_seen and own.row.is_message else [own]
                held += [(op, wait.actor) for op in behind if not (op.blocked_on or op.finished)]
            for pending, actor in held:
                pending.blocked_on.append(actor)
            waits = unmoved if held else []

    def _pending_op(self, row: Row) -> PendingOp:
        key: Hashable = row.sequence_key, row.seq
        if row.any_peer and row.timed_out:  # these all waited for the same ranks
            key = row.group_id, row.op
        elif row.refused or (row.any_peer and row.seq is None):
            key = row.position
        if key not in self._ops:
            pending = self._ops[key] = PendingOp(row, inside={row.rank: row})
            pending.numbered = row.aligned and not row.refused
            if pending.numbered:
                self._locate_members(pending)
                pending.blocked_on = self._blockers(pending)
        return self._ops[key]

    def _locate_members(self, pending: PendingOp) -> None:
        job, row = self._job, pending.row
        counts = job.launched_in(row.sequence_key)
        for rank in job.members(row) if row.peer is None else [row.peer]:
            if rank == row.rank:
                continue
            is_listening = row.op == "send" and (row.group_id, row.tag, rank) in self._listening
            if theirs := self._unfinished.get((row.sequence_key, row.seq, rank)):
                pending.inside[rank] = theirs
            elif is_listening or (row.seq is not None and counts.get(rank, 0) >= row.seq):
                pending.finished.append(rank)
            elif job.is_hidden(rank) and (rank in job.processes or rank in self._took_part):
                pending.hidden.append(rank)
            else:
                pending.absent.append(rank)

    def _blockers(self, pending: PendingOp) -> list[Actor]:
        job, rows = self._job, pending.inside.values()
        started = any(row.start_ns is not None for row in rows)
        failures = [(job.time_s(r.rank, r.end_ns), r.rank) for r in rows if r.error and r.end_ns]
        gave_up_s, quitter = min(failures, default=(None, 0))

        def blocks(row: Row) -> bool:
            if row.rank in self._dead or job.state(row.rank) is ProcessState.STOPPED:
                return True
            if gave_up_s is not None:
                lateness_s = job.time_s(row.rank, row.launch_ns) - gave_up_s
                if lateness_s > job.slack_s(row.rank, quitter):
                    return True
            if not (actor := self._running(row)).is_stream or row.start_ns is not None:
                return False
            # The rank has launched the op, but its GPU may not have reached it.
            wait = self._waits.get(actor)
            return started or bool(wait and (not wait.is_reached or wait.row.number < row.number))

        blockers = [self._owing(pending, rank) for rank in pending.absent]
        blockers += [self._running(row) for row in rows if blocks(row)]
        died = [self._owing(pending, rank) for rank in pending.finished if rank in self._dead]
        cut_short = (row for row in rows if not row.error and job.is_cut_short(row.rank))
        return blockers or died or list(map(self._running, cut_short))

    def _running(self, row: Row) -> Actor:
        """The actor that must carry out an op that has been launched."""
        on_host = row.device == "cpu" or row.dispatching or row.refused
        return Actor(row.rank, row.actor_thread if on_host else STREAM)

    def _owing(self, pending: PendingOp, rank: int) -> Actor:
        """The actor that keeps a rank from launching an op.

        The op is owed by the thread that ran the rank's last one in that group, or else by the
        namesake of the waiting thread. If that thread has run ahead, it waits for its own stream.
        """
        row = pending.row
        thread = Actor(rank, self._last_threads.get((row.sequence_key, rank), row.actor_thread))
        on_gpu = self._waits.get(Actor(rank, STREAM))
        if thread not in self._waits and on_gpu and on_gpu.row.actor_thread == thread.name:
            return on_gpu.actor
        return thread

    @cached_property
    def _took_part(self) -> set[int]:
        """The ranks that must have run an op, whether or not they have a record here."""
        job = self._job
        done = job.events.filter(pl.col("timing") != "launch", status="ok")
        done = done.filter(pl.col("together") | (pl.col("message") & ~pl.col("sends")))
        return {
            rank
            for row in job.rows(done.unique("sequence_key"))
            for rank in (job.members(row) if row.peer is None else [row.peer])
        }


def _networkx() -> Any:
    """Importing it takes 0.2 s, which a job without a long wait is spared."""
    import networkx

    return networkx
