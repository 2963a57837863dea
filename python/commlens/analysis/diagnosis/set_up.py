"""Finds what holds ranks up in init_process_group, new_group and destroy_process_group."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from commlens.analysis.diagnosis.findings import Finding, Place
from commlens.analysis.diagnosis.job import Job, is_timeout
from commlens.analysis.diagnosis.mismatches import odd_ones
from commlens.analysis.diagnosis.sentences import error_text, op_text, subject
from commlens.analysis.diagnosis.waits import LEAST_LONG_S
from commlens.record.set_up import DESTROY, INIT, NEW_GROUP, SetUpCall, find_new_group
from commlens.tables.job import Life, Process
from commlens.wording import plural, ranks_text

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")
_SIDES = 4
_SOON_S = 60  # after groups were made wrongly, within which any other trouble is put down to that
_ADVICE = {
    "world_size": "Take the size from the launcher's WORLD_SIZE, and give each host the same.",
    "address": "Give every host the same MASTER_ADDR and MASTER_PORT.",
    "rank": "LOCAL_RANK taken for RANK, or two hosts with one --node-rank.",
    "members": "Every rank must call new_group for every group, its own or not, in one order.",
    INIT: "A size that is larger than what the launcher started, or a process that failed earlier.",
}


def with_set_up(job: Job, stuck_after_s: float, findings: list[Finding]) -> list[Finding]:
    """Takes the findings about ops, and drops those that only follow from the set-up."""
    faults = _SetUp(job, stuck_after_s)
    if world := next(faults.of_world(), None):
        return [world]
    if found := faults.of_members():
        members, made_s = found
        last_s = max(
            (job.time_s(rank, row.launch_ns) for rank, row in job.last_rows.items()), default=made_s
        )
        return [members, *findings] if last_s - made_s > _SOON_S else [members]
    for ranks in faults.waiting_together():
        findings = faults.explain(ranks, findings)
    return findings


class _SetUp:
    def __init__(self, job: Job, stuck_after_s: float) -> None:
        self._job, self._stuck_after_s = job, stuck_after_s
        self._calls = {
            rank: call for rank, each in job.processes.items() if (call := each.set_up.last)
        }
        self._held = [rank for rank in sorted(self._calls) if self._is_held(rank)]

    def _age_s(self, rank: int) -> float:
        call = self._calls[rank]
        return max((call.end_ns or self._job.processes[rank].seen_ns or 0) - call.start_ns, 0) / 1e9

    def _is_held(self, rank: int) -> bool:
        job, call, row = self._job, self._calls[rank], self._job.last_rows.get(rank)
        if call.status == "ok" or job.processes[rank].exit_code == 0:
            return False
        if call.status == "failed":
            got_over_it = row is not None and row.launch_ns > (call.end_ns or 0)
            fatal = job.has_crashed(rank) or is_timeout(call.error)
            return fatal and not got_over_it and call.op != DESTROY
        patience_s = min(self._stuck_after_s, LEAST_LONG_S if job.has_ended(rank) else float("inf"))
        return self._age_s(rank) >= patience_s

    def _place(self, ranks: Sequence[int], call: SetUpCall | None = None, **fields: Any) -> Place:
        call = call or self._calls[ranks[0]]
        return Place(
            ranks=tuple(ranks),
            op=call.op,
            group=None,
            seq=None,
            peer=None,
            site=call.site,
            step=None,
            status=call.status,
            user_site=call.stack.user_site if call.stack else None,
            stack=call.stack.texts if call.stack else None,
            thread=call.thread,
            where=call.stack.where if call.stack else None,
            **fields,
        )

    def _waits(self, held: Sequence[int]) -> tuple[Place, ...]:
        calls = self._calls
        alike = _grouped(held, lambda rank: (calls[rank].op, calls[rank].site, calls[rank].status))
        return tuple(
            self._place(some, age_s=max(map(self._age_s, some))) for some in alike.values()
        )

    def _finding(
        self,
        kind: str,
        ranks: Iterable[int],
        about: Place,
        message: str,
        held: Sequence[int],
        **fields: Any,
    ) -> Finding:
        job, at_fault = self._job, sorted(set(ranks))
        lives = {job.life(rank) for rank in at_fault}
        return Finding(
            kind=kind,
            ranks=tuple(at_fault),
            message=f"{message[0].upper()}{message[1:]}.",
            waiting=tuple(rank for rank in held if rank not in set(at_fault)),
            op=about.op,
            site=about.site,
            user_site=about.user_site,
            state=lives.pop() if len(lives) == 1 else None,
            waited_s=max(map(self._age_s, held), default=None),
            waits=self._waits(held),
            **fields,
        )

    def _mismatch(
        self, field: str, sides: Sequence[Place], opening: str, at_fault: Iterable[int]
    ) -> Finding:
        texts = (
            f"{subject(list(each.ranks), 'has', 'have')} {each.value}" for each in sides[:_SIDES]
        )
        message = f"{opening} {op_text(sides[0])}: {'; '.join(texts)}"
        fields = {"field": field, "sides": tuple(sides), "advice": _ADVICE[field]}
        return self._finding("mismatch", at_fault, sides[0], message, self._held, **fields)

    def of_world(self) -> Iterator[Finding]:
        """Ranks that don't agree on what they are joining."""
        tables = self._job.tables
        processes = [each for each in (*tables.processes, *tables.twins) if each.set_up.last]
        for field, noun, value_of in (
            ("world_size", "the world's size", lambda each: plural(each.world_size or 0, "rank")),
            ("address", "where to meet", lambda each: each.rendezvous or "no address"),
        ):
            alike = _grouped(processes, value_of)
            # Until one waits long, they may be two jobs that are both starting.
            if len(alike) > 1 and (field == "world_size" or self._held or self._has_long_ops):
                sides = sorted(
                    (self._side(own, value) for value, own in alike.items()),
                    key=lambda each: len(each.ranks),
                )
                at_fault = odd_ones([list(each.ranks) for each in sides])
                yield self._mismatch(field, sides, f"ranks disagree on {noun} in", at_fault)
        if twins := {each.rank for each in tables.twins if each.set_up.last}:
            same = sorted(
                (each for each in processes if each.rank in twins), key=lambda each: each.rank
            )
            sides = [self._side([each], f"pid {each.pid} on {each.host}") for each in same]
            absent = [rank for gap in tables.absent_ranks for rank in gap]
            nobody = f", and none {ranks_text(absent)}," if absent else ""
            opening = f"two or more processes claim {ranks_text(sorted(twins))}{nobody} in"
            yield self._mismatch("rank", sides, opening, twins)

    @property
    def _has_long_ops(self) -> bool:
        idle_s = (self._job.idle_s(rank) or 0 for rank in self._job.processes)
        return max(idle_s) >= self._stuck_after_s

    def _side(self, processes: Sequence[Process], value: str) -> Place:
        call = processes[0].set_up.last
        assert call is not None
        if call.op != INIT:  # of which nothing more is kept
            call = call._replace(op=INIT, site=None, stack=None)
        return self._place(sorted(each.rank for each in processes), call, value=value)

    def of_members(self) -> tuple[Finding, float] | None:
        """The first group that ranks made with different members, and when."""
        tables = self._job.tables
        alike = _grouped(
            range(len(tables.processes)), lambda slot: tables.processes[slot].set_up.packed_groups
        )
        by_place: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for slots in alike.values() if len(alike) > 1 else ():
            for place, members in tables.processes[slots[0]].set_up.groups.items():
                by_place[place][members].append(slots[0])
        for place in sorted(place for place, sides in by_place.items() if len(sides) > 1):
            calls = {}
            for firsts in list(by_place[place].values())[: 2 * _SIDES]:
                slots = [
                    slot
                    for each in firsts
                    for slot in alike[tables.processes[each].set_up.packed_groups]
                ]
                if call := find_new_group(tables.image_readers[firsts[0]](), place):
                    calls[tuple(sorted(tables.processes[slot].rank for slot in slots))] = call
            # Groups of one rank meet nobody, so it does no harm that they have one name.
            if len(calls) > 1 and any(len(call.members) > 1 for call in calls.values()):
                sides = [
                    self._place(
                        ranks, call, value=f"members {ranks_text(call.members).partition(' ')[2]}"
                    )
                    for ranks, call in sorted(calls.items())
                ]
                involved = {
                    rank for ranks, call in calls.items() for rank in (*ranks, *call.members)
                }
                ranks, call = min(calls.items())
                finding = self._mismatch(
                    "members", sides, "ranks disagree on the members of", involved
                )
                return finding, self._job.time_s(ranks[0], call.start_ns)
        return None

    def waiting_together(self) -> Iterable[list[int]]:
        calls = self._calls
        return _grouped(self._held, lambda rank: (calls[rank].op, calls[rank].member_runs)).values()

    def _has_come(self, rank: int, call: SetUpCall) -> bool:
        process, last = self._job.processes.get(rank), self._calls.get(rank)
        if process is None or call.op == INIT:
            return process is not None
        if call.op == NEW_GROUP and call.place:
            return (
                last is not None and last.place == call.place
            ) or call.place in process.set_up.groups
        same = last is not None and (last.op, last.member_runs) == (call.op, call.member_runs)
        return same or (call.op == DESTROY and process.life is Life.EXITED)

    def explain(self, held: list[int], findings: list[Finding]) -> list[Finding]:
        """Takes ranks that are held up in one call."""
        call, ours = self._calls[held[0]], set(held)
        absent = [rank for rank in call.members if not self._has_come(rank, call)]
        # Their deaths, and the ops that they have left behind, are not what is wrong.
        findings = [
            each
            for each in findings
            if not (each.kind == "dead" and ours & set(each.ranks))
            and not (
                each.kind == "missing" and absent and each.waiting and ours >= set(each.waiting)
            )
        ]
        against = [each for each in findings if each.kind == "missing" and ours & set(each.ranks)]
        if against and call.op == DESTROY:
            return findings
        if against and absent:
            return [
                self._only_some(held, against[0]),
                *(each for each in findings if each not in against),
            ]
        for index, each in enumerate(findings):
            if {*each.ranks, *each.waiting} & set(absent) or each.kind == "dead":
                waiting = tuple(sorted({*each.waiting, *held} - set(each.ranks)))
                waits = (*each.waits, *self._waits(held))
                return [
                    *findings[:index],
                    dataclasses.replace(each, waiting=waiting, waits=waits),
                    *findings[index + 1 :],
                ]
        return [self._of_wait(held, absent), *findings]

    def _only_some(self, held: list[int], others: Finding) -> Finding:
        about = self._place(held, value="1")
        message = (
            f"{subject(held, 'is', 'are')} in {op_text(about)}, which "
            f"{ranks_text(others.waiting)} did not call before {op_text(others.waits[0])}"
        )
        sides = about, *(dataclasses.replace(each, value="0") for each in others.waits)
        fields = {"field": "count", "sides": sides, "advice": _ADVICE["members"]}
        finding = self._finding(
            "mismatch", [*held, *others.waiting], about, message, held, **fields
        )
        return dataclasses.replace(finding, waits=(*finding.waits, *others.waits))

    def _of_wait(self, held: list[int], absent: list[int]) -> Finding:
        job, calls, about = self._job, self._calls, self._place(held)
        call = calls[held[0]]
        refused = [rank for rank in held if calls[rank].error and not is_timeout(calls[rank].error)]
        if refused:
            first = min(refused, key=lambda rank: job.time_s(rank, calls[rank].end_ns or 0))
            about = self._place([first])
            message = f"on rank {first}, {op_text(about)} failed: {error_text(calls[first].error)}"
            return self._finding("failed", [first], about, message, held)
        is_open = not any(job.has_ended(rank) or calls[rank].error for rank in held)
        where = op_text(about)
        if call.op == INIT:
            where += f", for a world of {call.world_size:,}"
            where += f" at {call.address}" if call.address else ""
        if absent:
            verb = (
                subject(absent, "has not come", "have not come")
                if is_open
                else f"{ranks_text(absent)} never came"
            )
            message = f"{verb} to {where}, which {subject(held, 'is', 'are')} in"
            advice = _ADVICE.get(call.op)
            return self._finding(
                "missing", absent, about, message, held, suspected=is_open, advice=advice
            )
        addresses = _grouped(held, lambda rank: calls[rank].address or "no address")
        if len(addresses) > 1:
            sides = sorted(
                (self._place(ranks, value=value) for value, ranks in addresses.items()),
                key=lambda each: len(each.ranks),
            )
            finding = self._mismatch("address", sides, "ranks disagree on where to meet in", held)
            return dataclasses.replace(finding, suspected=True)  # a host can have two names
        message = f"all ranks have come to {where}, but it does not end on {ranks_text(held)}"
        return self._finding("stalled", held, about, message, held, suspected=is_open)


def _grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
