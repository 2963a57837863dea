"""Follows waits from one world into another, so that a job of several has one diagnosis."""

import dataclasses
import signal
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from commlens.analysis.hangs.findings import Advice, Check, Finding, WorldSize, advice_fields
from commlens.tables.process import Process, ProcessState, RankProcess

_NAMED = 6  # processes in a sentence
_CROSSED = Advice(
    "Two worlds each wait for a process that is in an op of the other.",
    "Have the processes that are in both worlds run those ops in the same order.",
)


class WorldCheck(NamedTuple):
    """The diagnosis of one world by itself."""

    name: str | None
    is_joined: bool  # its processes each have another world of their own
    processes: Sequence[Process]
    check: Check


@dataclasses.dataclass(eq=False)
class _Item:
    """A finding, and what it turns out to follow from."""

    world: WorldCheck
    finding: Finding
    follows: "_Item | None" = None

    def processes(self, ranks: Iterable[int]) -> list[Process]:
        wanted = set(ranks)
        return [each for each in self.world.processes if each.rank in wanted]

    def ids(self, ranks: Iterable[int]) -> set[tuple[str, int | None]]:
        return {(each.host, each.pid) for each in self.processes(ranks)}

    @property
    def began_ns(self) -> float:
        """By the wall clock: when the first rank died, or began to wait."""
        finding = self.finding
        seen = self.processes(finding.ranks if finding.kind == "dead" else finding.held_up)
        last_ns = min(((each.seen_ns or 0) + each.unix_offset_ns for each in seen), default=2**63)
        return last_ns - 1e9 * (finding.waited_s or 0) * (finding.kind != "dead")


def join_checks(worlds: Sequence[WorldCheck], has_several: bool, *, stacks: bool = False) -> Check:
    """The first world is the main one, whose ranks the result's own fields are about."""
    main = worlds[0].check
    if not has_several:
        return main
    items = [_Item(world, finding) for world in worlds for finding in world.check.findings]
    items.sort(key=lambda each: (each.finding.suspected, each.began_ns, each.world.is_joined))
    for place, item in enumerate(items):
        others = (each for each in items if each.world is not item.world)
        item.follows = next(
            (each for each in others if _follows(item, each, is_later=each in items[:place])), None
        )
    roots: dict[_Item, list[_Item]] = {}
    for item in items:
        chain = [item]
        while (following := chain[-1].follows) and following not in chain:
            chain.append(following)
        cycle = chain[chain.index(following) :] if following else chain[-1:]
        roots.setdefault(min(cycle, key=items.index), []).append(item)
    findings = [
        _with_followers(root, roots[root])
        for root in sorted(roots, key=items.index)
        if root.follows or not _is_busy_elsewhere(root, main.stuck_after_s)
    ]
    is_still = all(each.check.idle_s is not None for each in worlds)
    theirs = [f"In {w.name}: {t}" for w in worlds[1:] for t in w.check.warnings if not w.is_joined]
    return dataclasses.replace(
        main,
        findings=tuple(findings),
        events=sum(each.check.events for each in worlds),
        warnings=(*main.warnings, *theirs),
        idle_s=min(each.check.idle_s or 0 for each in worlds) if is_still else None,
        stacks=main.stacks if stacks or (is_still and not findings) else None,
        unseen=tuple(dict.fromkeys(way for each in worlds for way in each.check.unseen)),
        worlds=tuple(WorldSize(each.name, each.check.world_size) for each in worlds),
    )


def _follows(item: _Item, other: _Item, *, is_later: bool) -> bool:
    finding, culprits = item.finding, item.ids(item.finding.ranks)
    if finding.kind not in ("missing", "dead", "stuck") or not culprits:
        return False
    if culprits <= other.ids(other.finding.held_up) - other.ids(other.finding.ranks):
        return True
    if finding.kind != "dead" or not is_later:
        return False
    # One death shows in each world of its process, and whoever then ends the job ends the rest.
    was_asked = all(each.signal == signal.SIGTERM for each in item.processes(finding.ranks))
    is_whole = len(culprits) == len(item.world.processes) > 1
    return culprits <= other.ids(other.finding.ranks) or was_asked or is_whole


def _is_busy_elsewhere(item: _Item, stuck_after_s: float) -> bool:
    """Whether the ranks that a world waits for are having their turn in another."""

    def is_busy(process: Process) -> bool:
        if not process.elsewhere or process.state is ProcessState.EXITED:
            return False
        launch_ns, is_waiting = process.elsewhere
        since_s = process.awake_s(launch_ns, process.seen_ns or 0) if launch_ns else stuck_after_s
        return is_waiting or since_s < stuck_after_s

    culprits = item.processes(item.finding.ranks)
    return item.finding.kind == "missing" and bool(culprits) and all(map(is_busy, culprits))


def _with_followers(root: _Item, items: Sequence[_Item]) -> Finding:
    finding, name = root.finding, root.world.name
    followers = [each for each in items if each is not root]
    involved = [
        *root.processes(finding.ranks),
        *root.processes({*finding.held_up} - {*finding.ranks}),
    ]
    message = f"In {name}: {finding.message}"
    awaited = ", ".join(str(each.name) for each in root.processes(finding.ranks)[:_NAMED])
    changes: dict[str, Any] = {}
    if root.world.is_joined:
        message += f" That is {awaited}." * bool(awaited)
        changes["step"] = None  # its processes each count steps of their own
    if root.follows:
        message += f" But {awaited} is waiting in {root.follows.world.name}, in a circle."
        changes |= {"kind": "deadlock", "suspected": False, **advice_fields(_CROSSED)}
    return dataclasses.replace(
        finding,
        **changes,
        message=message,
        world=name,
        processes=tuple(
            RankProcess(each.rank, each.host or None, each.pid, None, each.name)
            for each in involved
        ),
        waits_in_other_worlds=tuple(
            dataclasses.replace(place, world=each.world.name)
            for each in followers
            for place in each.finding.waits
        ),
    )
