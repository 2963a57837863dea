"""Finds ranks that disagree on the world that they join, or on a group's members."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from commlens.analysis.hangs.findings import Finding, Place
from commlens.analysis.hangs.mismatches import odd_ones
from commlens.analysis.hangs.sentences import SIDES
from commlens.analysis.hangs.set_up_calls import SetUpCalls, grouped
from commlens.record.set_up import INIT
from commlens.tables.process import Process
from commlens.wording import plural, ranks_text


def of_world(set_up: SetUpCalls) -> Iterator[Finding]:
    """Ranks that don't agree on what they are joining."""
    tables = set_up.job.tables
    processes = [each for each in (*tables.processes, *tables.twins) if each.set_up.last]
    for field, noun, value_of in (
        ("world_size", "the world's size", lambda each: plural(each.world_size or 0, "rank")),
        ("address", "where to meet", lambda each: each.rendezvous or "no address"),
    ):
        alike = grouped(processes, value_of)
        # Until one waits long, they may be two jobs that are both starting.
        if len(alike) > 1 and (field == "world_size" or set_up.held or _has_long_ops(set_up)):
            sides = sorted(
                (_side(set_up, own, value) for value, own in alike.items()),
                key=lambda each: len(each.ranks),
            )
            at_fault = odd_ones([list(each.ranks) for each in sides])
            yield set_up.mismatch(field, sides, f"ranks disagree on {noun} in", at_fault)
    if twins := {each.rank for each in tables.twins if each.set_up.last}:
        same = sorted(
            (each for each in processes if each.rank in twins), key=lambda each: each.rank
        )
        sides = [_side(set_up, [each], f"pid {each.pid} on {each.host}") for each in same]
        absent = [rank for gap in tables.absent_ranks for rank in gap]
        nobody = f", and none {ranks_text(absent)}," if absent else ""
        opening = f"two or more processes claim {ranks_text(sorted(twins))}{nobody} in"
        yield set_up.mismatch("rank", sides, opening, twins)


def _has_long_ops(set_up: SetUpCalls) -> bool:
    idle_s = (set_up.job.idle_s(rank) or 0 for rank in set_up.job.processes)
    return max(idle_s) >= set_up.stuck_after_s


def _side(set_up: SetUpCalls, processes: Sequence[Process], value: str) -> Place:
    call = processes[0].set_up.last
    assert call is not None
    if call.op != INIT:  # of which nothing more is kept
        call = call._replace(op=INIT, site=None, stack=None)
    return set_up.place(sorted(each.rank for each in processes), call, value=value)


def of_members(set_up: SetUpCalls) -> tuple[Finding, float] | None:
    """The first group that ranks made with different members, and when."""
    tables = set_up.job.tables
    processes = tables.processes
    alike = grouped(range(len(processes)), lambda index: processes[index].set_up.packed_groups)
    by_place: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for process_indices in alike.values() if len(alike) > 1 else ():
        for place, members in processes[process_indices[0]].set_up.groups.items():
            by_place[place][members].append(process_indices[0])
    for place in sorted(place for place, sides in by_place.items() if len(sides) > 1):
        calls = {}
        for firsts in list(by_place[place].values())[: 2 * SIDES]:
            indices = (
                index for each in firsts for index in alike[processes[each].set_up.packed_groups]
            )
            if call := tables.new_group_call(firsts[0], place):
                calls[tuple(sorted(processes[index].rank for index in indices))] = call
        # Groups of one rank meet nobody, so it does no harm that they have one name.
        if len(calls) > 1 and any(len(call.members) > 1 for call in calls.values()):
            sides = [
                set_up.place(
                    ranks, call, value=f"members {ranks_text(call.members).partition(' ')[2]}"
                )
                for ranks, call in sorted(calls.items())
            ]
            involved = {rank for ranks, call in calls.items() for rank in (*ranks, *call.members)}
            ranks, call = min(calls.items())
            finding = set_up.mismatch(
                "members", sides, "ranks disagree on the members of", involved
            )
            return finding, set_up.job.time_s(ranks[0], call.start_ns)
    return None
