"""Turns Flight Recorder dumps into the tables of one attempt."""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import polars as pl

from commlens.backends import known_backend
from commlens.errors import InputError, nothing_usable
from commlens.readers import common
from commlens.readers.attempts import choose_attempt
from commlens.readers.common import EventBuilder
from commlens.readers.dumps.file import Dump, Entry, read_dump
from commlens.readers.files import rank_in_name
from commlens.readers.protocol import Request
from commlens.record.callers import caller_fields
from commlens.record.fields import MAX_RANKS
from commlens.record.stacks import Frame, Stack, library_in, stack_of
from commlens.tables.groups import DEFAULT_DESCRIPTION, label_of
from commlens.tables.job import Advice, Tables
from commlens.tables.process import Process
from commlens.tables.schemas import REACHED_SCHEMA
from commlens.tables.store import FrameStore

_PEER = re.compile(r"\d+(?:->|<-)(\d{1,8})")
_NUMBER = re.compile(r"\d+")
# A number in a file's name is taken for a rank only if no more than this many ranks would then lack
# a dump. Larger numbers are pids or dates.
_MOST_ABSENT = 2**16
_ABSENT_FACTOR = 64  # likewise: the world may be this many times the ranks that are known of
_MOST_FRAMES = 256  # as many as a record keeps, so that both give the same stack
# Of backends for other makers' GPUs. Ascend's and Gaudi's are both called hccl; Ascend's has dumps.
_OTHER_DEVICES = {"xccl": "xpu", "hccl": "npu"}
_NOT_USER_CODE = re.compile(
    r"/torch/|/commlens/capture/|/(contextlib|functools|threading|typing_extensions)\.py$|^\?\?|^$"
)


@dataclass
class _Rank:
    """A dump, and the rank that it was found to belong to."""

    rank: int
    path: Path
    dump: Dump

    @property
    def last_ns(self) -> int:
        return max((entry.time_created_ns for entry in self.dump.entries[-1:]), default=0)


def read_dumps(paths: Sequence[Path], request: Request) -> Tables:
    warnings = request.warnings
    dumps = {}
    for path in paths:
        try:
            dumps[path] = read_dump(path, request.tick)
        except InputError as error:
            warnings.append(str(error))
    if not (ranks := list(_with_ranks(dumps, warnings))):
        raise nothing_usable(warnings)
    runs = _split_runs(ranks)
    began_ns = [max(each.last_ns for each in run) for run in runs]
    ranks = sorted(
        runs[choose_attempt(began_ns, request.attempt, warnings)], key=lambda each: each.rank
    )

    listed = {
        name: known
        for each in ranks
        for name, config in each.dump.pg_config.items()
        if (known := _members(config.ranks))
    }
    sizes = [
        len(_members(each.dump.pg_config[""].ranks)) for each in ranks if "" in each.dump.pg_config
    ]
    world_size = max(
        [ranks[-1].rank + 1, *sizes, *(max(members) + 1 for members in listed.values())]
    )
    # Gloo keeps one group's members, under an empty name, and it is not known whose.
    members: dict[str, Sequence[int]] = {name: each for name, each in listed.items() if name}
    for each in ranks:
        for entry in each.dump.entries:
            if entry.process_group[1:] == [DEFAULT_DESCRIPTION]:
                members.setdefault(entry.group_name, range(world_size))

    stacks: dict[int, Stack] = {}
    by_rank = {each.rank: list(_events(each, members, stacks)) for each in ranks}
    launches, calls = common.frames_of(by_rank)
    events = (event for own in by_rank.values() for event in own)
    unknown = Counter(event.variant for event in events if event.op == common.UNKNOWN_OP)
    warnings += common.about_unknown_ops(unknown)
    if (launches["status"] == "pending").any():
        warnings.append(
            "A dump doesn't say how long an op had been pending, so a hang is only suspected"
        )
    return Tables(
        store=FrameStore(launches, list(by_rank)),
        calls=calls,
        stacks=stacks,
        processes=tuple(map(_process, ranks)),
        world_size=world_size,
        members={name: common.runs_of(each) for name, each in members.items()},
        warnings=tuple(warnings),
        advice=Advice(buffer_setting="TORCH_FR_BUFFER_SIZE"),
        reached=pl.DataFrame(list(_reached(ranks, members)), REACHED_SCHEMA, orient="row"),
    )


def _add_caller(event: EventBuilder, entry: Entry, stacks: dict[int, Stack]) -> None:
    """A dump may have C++ frames among Python's."""
    sites = (
        f"{f.filename}:{f.line}" for f in entry.frames if not _NOT_USER_CODE.search(f.filename)
    )
    frames = [
        _frame(f.filename, f.line, f.name)
        for f in entry.frames[:_MOST_FRAMES]
        if f.filename.endswith((".py", ">"))
    ]
    stack = stack_of(frames) if frames else None
    if stack:
        stacks[stack.id] = stack
    for name, value in caller_fields(next(sites, None), stack, None, event.op, event.dtype).items():
        setattr(event, name, value)


@functools.lru_cache(maxsize=4096)
def _frame(file: str, line: int, function: str) -> Frame:
    torch = file[file.rfind("/torch/") + 1 :] if "/torch/" in file else None
    return Frame(file, line, function, library_in(file) or torch)


def _members(listed: str | list[int]) -> list[int]:
    members, whole = common.numbers_in(listed)
    return (
        members
        if whole
        and all(0 <= rank < len(members) * _MOST_ABSENT for rank in members)
        and max(members, default=0) < MAX_RANKS
        else []
    )


def _with_ranks(dumps: dict[Path, Dump], warnings: list[str]) -> Iterator[_Rank]:
    """Finds each dump's rank, from its groups or else from a number in its name.

    A name may also hold a pid or a date. Among names of one pattern, one position has the ranks.
    """
    alike: dict[str, list[Path]] = defaultdict(list)
    for path in dumps:
        alike[_NUMBER.sub("#", path.name)].append(path)
    for paths in alike.values():
        possible = {path: _possible_ranks(dumps[path], len(dumps)) for path in paths}
        place = _place_of_ranks(possible)
        for path, (ranks, is_sure) in possible.items():
            numbers = _NUMBER.findall(path.name)
            if is_sure:
                yield _Rank(min(ranks), path, dumps[path])
            elif (named := rank_in_name(path)) is not None and named in ranks:
                yield _Rank(named, path, dumps[path])
            elif place is not None and int(numbers[place]) in ranks:
                yield _Rank(int(numbers[place]), path, dumps[path])
            elif len(dumps) == 1:
                yield _Rank(min(ranks), path, dumps[path])
            else:
                warnings.append(f"{path} can't be used: {common.NO_RANK}")


def _possible_ranks(dump: Dump, files: int) -> tuple[Collection[int], bool]:
    """A rank is a member of each of its groups, which in a mesh leaves only one: then it is sure.

    Gloo lists one group alone, without a name, and that may be another rank's view of a subgroup.
    """
    groups = [set(found) for each in dump.pg_config.values() if (found := _members(each.ranks))]
    if groups and "" not in dump.pg_config and (shared := set.intersection(*groups)):
        return shared, len(shared) == 1
    highest = max(map(max, groups), default=0)
    return range(
        max(highest + 1, files) * _ABSENT_FACTOR if groups else _MOST_ABSENT + files
    ), False


def _place_of_ranks(possible: dict[Path, tuple[Collection[int], bool]]) -> int | None:
    """Picks the position that fits most files, tells most apart, and has the lowest numbers."""
    columns = zip(*(map(int, _NUMBER.findall(path.name)) for path in possible), strict=True)
    scores = []
    for place, numbers in enumerate(columns):
        allowed = zip(numbers, possible.values(), strict=True)
        if fitting := [number for number, (ranks, _) in allowed if number in ranks]:
            scores.append((len(fitting), len(set(fitting)), -max(fitting), place))
    return max(scores)[-1] if scores else None


def _split_runs(ranks: list[_Rank]) -> list[list[_Rank]]:
    """Returns the runs, oldest first. A dump has no run id, so only paths tell them apart."""
    distinct = {(each.rank, each.last_ns, len(each.dump.entries)): each for each in ranks}
    if len({each.rank for each in ranks}) == len(distinct):
        return [list(distinct.values())]
    runs: dict[str, dict[int, _Rank]] = defaultdict(dict)
    for each in ranks:
        own = [found for found in _NUMBER.finditer(str(each.path)) if int(found[0]) == each.rank]
        cut = own[-1].span() if own else (0, 0)
        before, after = str(each.path)[: cut[0]], str(each.path)[cut[1] :]
        twin = runs[f"{before}*{after}"].setdefault(each.rank, each)
        if twin is not each or (len(runs) == len(ranks) > 2):
            raise InputError(
                f"{each.path} and another dump are of the same rank, so there are two runs "
                "here: name the files of one"
            )
    return sorted(
        (list(run.values()) for run in runs.values()), key=lambda run: max(r.last_ns for r in run)
    )


def _process(rank: _Rank) -> Process:
    entries = rank.dump.entries
    dropped = max(entries[-1].record_id + 1 - len(entries), 0) if entries else 0
    return Process(rank=rank.rank, host="", clock=f"dump {rank.rank}", dropped=dropped)


def _events(
    rank: _Rank, members: dict[str, Sequence[int]], stacks: dict[int, Stack]
) -> Iterator[EventBuilder]:
    numbered = set()
    for entry, closing in _with_batches(rank.dump.entries, members):
        backend, _, variant = entry.profiling_name.partition(":")
        op = common.op_of(variant) or common.UNKNOWN_OP
        name, group = entry.group_name, members.get(entry.group_name)
        event = EventBuilder(
            op=op,
            backend=backend,
            variant=variant.partition(" ")[0],
            origin="dump",
            rank=rank.rank,
            device=_device_of(backend),
            group_id=name,
            group=label_of(name, "".join(entry.process_group[1:2])),
            group_size=len(group) if group else None,
            dtype=common.dtype_of(entry.input_dtypes or entry.output_dtypes),
            input_shapes=entry.input_sizes,
            output_shapes=entry.output_sizes,
            launch_ns=entry.time_created_ns,
        )
        _add_caller(event, entry, stacks)
        if event.is_message:  # these are numbered per group, which doesn't pair them
            peer = _PEER.search(variant)
            event.peer = (
                group[int(peer[1])] if group and peer and int(peer[1]) < len(group) else None
            )
        else:
            event.seq = entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id
            if (name, event.seq) in numbered:
                continue
            numbered.add((name, event.seq))
        if op == "all_to_all":
            event.input_splits = event.output_splits = common.UNKNOWN_SPLITS
        event.measure()
        _add_state(event, closing)
        yield event


def _with_batches(
    entries: list[Entry], members: dict[str, Sequence[int]]
) -> Iterator[tuple[Entry, Entry]]:
    """Yields each op, and the entry with its state: in a batch, only the closing one is updated.

    An uneven all-gather or reduce-scatter is a batch of one broadcast or reduce for each rank.
    """
    closing = {_batch(entry): entry for entry in entries if entry.closes_batch}
    parts = defaultdict(list)
    for entry in entries:
        last = closing.get(_batch(entry), entry)
        is_one_op = last.closes_batch and common.op_of(last.profiling_name) is not None
        if not is_one_op:
            if not entry.closes_batch:
                yield entry, last
        elif entry is not last:
            parts[id(last)].append(entry)
        else:
            own = parts.pop(id(entry), [])
            yield (
                _joined(entry, own if len(own) == len(members.get(entry.group_name, ())) else []),
                entry,
            )


def _joined(closing: Entry, parts: list[Entry]) -> Entry:
    """Only the whole array is known, since a part's entry doesn't say which rank is its root."""
    sizes = [size for part in parts for size in part.input_sizes]
    gathers = common.op_of(closing.profiling_name) == "all_gather"
    return msgspec.structs.replace(
        closing,
        input_sizes=[] if gathers else sizes,
        output_sizes=sizes if gathers else [],
        input_dtypes=[dtype for part in parts for dtype in part.input_dtypes],
    )


@functools.lru_cache(maxsize=64)
def _device_of(backend: str) -> str:
    """The Flight Recorder was made for GPUs, so a backend without a row is taken to run on one."""
    known = known_backend(backend)
    return "cpu" if known and not known.on_gpu else _OTHER_DEVICES.get(backend, "cuda")


def _batch(entry: Entry) -> tuple[str, int | None, int | None]:
    return entry.group_name, entry.collective_seq_id or entry.seq_id, entry.p2p_seq_id


def _add_state(event: EventBuilder, entry: Entry) -> None:
    """Gloo only ever retires an entry. Times are those at which a watchdog noticed."""
    if entry.state != "completed" and not entry.retired:
        event.status, event.timing = "pending", "future" if event.device == "cpu" else "device"
        event.start_ns = entry.time_discovered_started_ns or None
    elif (
        entry.duration_ms
        and math.isfinite(entry.duration_ms)
        and (end_ns := entry.time_discovered_completed_ns)
    ):
        event.timing, event.end_ns = "device", end_ns
        event.start_ns = min(max(end_ns - round(entry.duration_ms * 1e6), 0), end_ns)


def _reached(
    ranks: list[_Rank], members: dict[str, Sequence[int]]
) -> Iterator[tuple[int, str, int]]:
    """A dump may hold unfinished ops alone. Its counters then say how far the rank had got.

    They are keyed by an index of the rank's own, which a peer with the same indexes can put a name
    to. They count messages too, so they serve only where that peer's shows its last collective.
    """
    by_rank = {each.rank: each.dump.pg_status for each in ranks}
    done = set()
    for each in ranks:
        for name, entry in {entry.group_name: entry for entry in each.dump.entries}.items():
            status = each.dump.pg_status.get(str(entry.pg_id))
            if (
                name in done
                or not status
                or status.last_enqueued_collective != entry.collective_seq_id
            ):
                continue
            done.add(name)
            for rank in members.get(name, ()) if not entry.p2p_seq_id else ():
                if (theirs := by_rank.get(rank)) and theirs.keys() == each.dump.pg_status.keys():
                    yield rank, name, theirs[str(entry.pg_id)].last_completed_collective
