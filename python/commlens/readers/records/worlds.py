"""Puts the worlds that make up a job together, and names them and their processes.

A world is an `init_process_group`, or a group that processes of other worlds made by hand. Worlds
that are alive at the same time belong together if they share a process, a `commlens run` or a
scheduler's job. A world that follows one like it begins the job's next attempt.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from commlens.errors import InputError
from commlens.readers.records.attempts import Attempt, common_clock, may_be_mixed, split_attempts
from commlens.readers.records.file import RecordFile
from commlens.record.header import JoinedWorld


@dataclass(frozen=True)
class World:
    """The records of one world, by the ranks that their processes have in it."""

    name: str  # which no other world of the job has
    role: str  # the same for worlds of one kind, as several rollout engines are
    size: int
    records: Attempt
    joined_as: str | None = None  # its name in the records, if its processes have other worlds


@dataclass(frozen=True)
class JobRecords:
    """One attempt of a job."""

    worlds: tuple[World, ...] = ()
    own: Sequence[Attempt] = ()  # the records of each `init_process_group`, of this job
    beside: Sequence[Attempt] = ()  # and of all in the directory

    @cached_property
    def may_be_mixed(self) -> bool:
        """Whether another job that looks the same was recording there at the same time."""
        return any(may_be_mixed(each, self.beside) for each in self.own)

    @property
    def created_unix_ns(self) -> int:
        return max(each.records.created_unix_ns for each in self.worlds)

    @property
    def files(self) -> list[RecordFile]:
        records = [each.records for each in self.worlds]
        files = (file for each in records for file in (*each.files.values(), *each.twins))
        return list({file.header.id: file for file in files}.values())

    @cached_property
    def process_names(self) -> dict[str, str]:
        """By record id, and empty for a job of one world, whose ranks need no other name."""
        return {
            file.header.id: f"{world.name} rank {rank}"
            for world in self.worlds[::-1]
            for rank, file in world.records.files.items()
            if len(self.worlds) > 1
        }

    def world(self, name: str | None) -> World:
        """By default the one that trains, or else the one that has run most ops."""
        if name is None:
            return max(self.worlds, key=_weight)
        if world := next((each for each in self.worlds if each.name == name), None):
            return world
        names = ", ".join(each.name for each in self.worlds)
        raise InputError(f"there is no world {name}, only {names}")


def _weight(world: World) -> tuple[bool, int, int]:
    header = world.records.header
    return world.joined_as is None, header.optimizer_steps, header.events


def split_jobs(files: Iterable[RecordFile]) -> list[JobRecords]:
    """Sorts records into the attempts of jobs, and returns those oldest first."""
    attempts = split_attempts(files)
    jobs: list[list[Attempt]] = []
    alive: list[list[Attempt]] = []  # the jobs that a later world may yet be part of, newest first
    for attempt in attempts:
        overlapping = {
            each for job in alive for each in job if max(_seen_since_ns(each, attempt)) > 0
        }
        alive = [job for job in alive if overlapping.intersection(job)]
        related = (j for j in alive if any(_are_related(w, attempt) for w in j if w in overlapping))
        job = next(related, [])
        replaced = [each for each in job if _replaces(attempt, each)]
        if job and not replaced:
            job.append(attempt)
        else:
            jobs.append([*(w for w in job if w in overlapping and w not in replaced), attempt])
            alive.insert(0, jobs[-1])
    return [JobRecords(tuple(_worlds(job)), job, attempts) for job in jobs]


def _are_related(earlier: Attempt, later: Attempt) -> bool:
    ours, theirs = earlier.header, later.header
    if not (ours.name and theirs.name):  # older records have one world each
        return False
    if (ours.rendezvous, ours.world_size) == (theirs.rendezvous, theirs.world_size):
        return False
    share_a_job = ours.scheduler_job == theirs.scheduler_job != ""
    return bool(share_a_job or earlier.run_ids & later.run_ids or _places(earlier) & _places(later))


def _replaces(later: Attempt, earlier: Attempt) -> bool:
    ours, theirs = earlier.header, later.header
    has_ended = any(
        since_ns < 0 and header.has_ended
        for header, since_ns in zip(earlier.headers, _seen_since_ns(earlier, later), strict=True)
    )
    return ours.name == theirs.name and (has_ended or ours.restart != theirs.restart)


def _seen_since_ns(earlier: Attempt, later: Attempt) -> list[int]:
    """For how long each process of the one has outlived the start of the other, or may yet."""
    shift_ns = common_clock([*earlier.headers, later.header])
    began_ns = later.header.created_ns + shift_ns(later.header)
    return [
        each.seen_ns + shift_ns(each) - began_ns + each.lag_ns * (not each.has_ended)
        for each in earlier.headers
    ]


def _places(attempt: Attempt) -> set[tuple[str, str]]:
    return {(each.name, each.rendezvous) for header in attempt.headers for each in header.joined}


def _is_own(file: RecordFile, world: JoinedWorld) -> bool:
    """A process without init_process_group has the first world that it joined for its own."""
    header = file.header
    same_place = bool(world.rendezvous) and header.rendezvous.startswith(world.rendezvous)
    return same_place and (header.rank, header.world_size) == (world.rank, world.size)


def _worlds(attempts: Sequence[Attempt]) -> Iterator[World]:
    joined: dict[tuple[str, str], list[tuple[RecordFile, JoinedWorld]]] = defaultdict(list)
    for file in (file for attempt in attempts for file in attempt.files.values()):
        for world in file.header.joined:
            joined[world.name, world.rendezvous].append((file, world))
    further = [each for each in joined.values() if not all(_is_own(*pair) for pair in each)]
    in_further = {
        file.header.id for each in further for file, world in each if _is_own(file, world)
    }
    counts: Counter[str] = Counter()

    def named(role: str, size: int, records: Attempt, joined_as: str | None = None) -> World:
        counts[role] += 1
        name = role if counts[role] == 1 else f"{role}#{counts[role]}"
        return World(name, role, size, records, joined_as)

    for attempt in attempts:
        if attempt.header.id not in in_further:
            header = attempt.files[min(attempt.files)].header
            yield named(header.name or "world", header.world_size, attempt)
    for members in further:
        first = members[0][1]
        records = Attempt({world.rank: file for file, world in members})
        yield named(first.name, first.size, records, first.name)
