"""The calls that make and destroy groups, as findings and their evidence."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from commlens.analysis.hangs.findings import Advice, Finding, Place, advice_fields
from commlens.analysis.hangs.job import Job, is_timeout
from commlens.analysis.hangs.sentences import SIDES, op_text, subject
from commlens.analysis.hangs.waits import LEAST_LONG_S
from commlens.record.set_up import DESTROY, INIT, SetUpCall

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")
ADVICE = {
    "world_size": Advice(
        "The ranks were given different world sizes.",
        "Take the size from the launcher's WORLD_SIZE, and give each host the same.",
    ),
    "address": Advice(
        "The ranks were given different addresses for the rendezvous.",
        "Give every host the same MASTER_ADDR and MASTER_PORT.",
    ),
    "rank": Advice(
        "LOCAL_RANK was probably taken for RANK, or two hosts have one --node-rank.",
        "Leave the rank to the launcher, and give each host a node rank of its own.",
    ),
    "members": Advice(
        "The ranks did not make the same calls to new_group.",
        "Call new_group for every group on every rank, a member or not, in one order.",
    ),
    INIT: Advice(
        "The world size is larger than what the launcher started, or a process failed earlier.",
        "Leave the size to the launcher, and read the missing rank's log.",
    ),
}


class SetUpCalls:
    """The ranks' calls of init_process_group, new_group and destroy_process_group.

    `last` has each rank's last call, and `held` the ranks that are blocked in theirs.
    """

    def __init__(self, job: Job, stuck_after_s: float) -> None:
        self.job, self.stuck_after_s = job, stuck_after_s
        self.last = {
            rank: call for rank, each in job.processes.items() if (call := each.set_up.last)
        }
        self.held = [rank for rank in sorted(self.last) if self._is_held(rank)]

    def _age_s(self, rank: int) -> float:
        call, process = self.last[rank], self.job.processes[rank]
        return process.awake_s(call.start_ns, call.end_ns or process.seen_ns or 0)

    def _is_held(self, rank: int) -> bool:
        job, call, row = self.job, self.last[rank], self.job.last_rows.get(rank)
        if call.status == "ok" or job.processes[rank].exit_code == 0:
            return False
        if call.status == "failed":
            got_over_it = row is not None and row.launch_ns > (call.end_ns or 0)
            fatal = job.has_crashed(rank) or is_timeout(call.error)
            return fatal and not got_over_it and call.op != DESTROY
        patience_s = min(self.stuck_after_s, LEAST_LONG_S if job.has_ended(rank) else float("inf"))
        return self._age_s(rank) >= patience_s

    def place(self, ranks: Sequence[int], call: SetUpCall | None = None, **fields: Any) -> Place:
        call = call or self.last[ranks[0]]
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

    def waits(self, held: Sequence[int]) -> tuple[Place, ...]:
        calls = self.last
        alike = grouped(held, lambda rank: (calls[rank].op, calls[rank].site, calls[rank].status))
        return tuple(self.place(some, age_s=max(map(self._age_s, some))) for some in alike.values())

    def finding(
        self,
        kind: str,
        ranks: Iterable[int],
        about: Place,
        message: str,
        held: Sequence[int],
        **fields: Any,
    ) -> Finding:
        job, at_fault = self.job, sorted(set(ranks))
        states = {job.state(rank) for rank in at_fault}
        return Finding(
            kind=kind,
            ranks=tuple(at_fault),
            message=f"{message[0].upper()}{message[1:]}.",
            waiting=tuple(rank for rank in held if rank not in set(at_fault)),
            held_up=tuple(held),
            op=about.op,
            site=about.site,
            user_site=about.user_site,
            state=states.pop() if len(states) == 1 else None,
            waited_s=max(map(self._age_s, held), default=None),
            waits=self.waits(held),
            **fields,
        )

    def mismatch(
        self, field: str, sides: Sequence[Place], opening: str, at_fault: Iterable[int]
    ) -> Finding:
        texts = (
            f"{subject(list(each.ranks), 'has', 'have')} {each.value}" for each in sides[:SIDES]
        )
        message = f"{opening} {op_text(sides[0])}: {'; '.join(texts)}"
        fields = {"field": field, "sides": tuple(sides), **advice_fields(ADVICE[field])}
        return self.finding("mismatch", at_fault, sides[0], message, self.held, **fields)


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
