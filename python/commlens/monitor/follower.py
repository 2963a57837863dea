"""Keeps up with the records of a world by their headers, which is cheap at any size."""

import dataclasses
import os
import time
from collections import Counter
from collections.abc import Collection

import msgspec
import numpy as np

from commlens.monitor.directory import JobDirectory
from commlens.readers.records.attempts import Attempt
from commlens.readers.records.file import Newest, RecordFile, is_local
from commlens.readers.records.liveness import Watcher, reopened
from commlens.readers.records.reader import read_world
from commlens.readers.records.worlds import World
from commlens.record import layout
from commlens.tables.job import Tables
from commlens.tables.process import ProcessState

# The fields of a header that change while its process runs.
_MOVING = (
    "cells",
    "events",
    "steps",
    "cursor",
    "claims",
    "heartbeat_ns",
    "heartbeat_unix_ns",
    "suspended_ns",
    "resumed_ns",
    "idle_since_ns",
    "idle_until_ns",
)
_SWITCHED = ["state", "keeping", "pause", "sampling"]  # which change seldom, and have it reopened
_JITTER_S = 0.3  # by which a live record's next change may be late


class Follower:
    """Follows one world of a job. Its arrays and lists are by process."""

    def __init__(self, directory: JobDirectory, world: World) -> None:
        self._directory = directory
        self._watcher = Watcher()
        self.files: list[RecordFile] = []  # each as it was when it was last opened in full
        self.process_states: list[ProcessState] = []
        self._headers = np.zeros(0, layout.HEADER)
        self._launched_s = self._beat_s = np.zeros(0)  # when each was last seen to
        self._idle_ns = np.zeros(0, np.int64)
        self.period_s = 0.0  # the longest that a file may be behind its process
        self.adopt(world)

    def refresh(self, *, patient: bool = False, suspended: bool = False) -> None:
        """Unless it is `patient`, a process elsewhere counts as running until more is known.

        If the caller was `suspended` since the last refresh, that time makes no rank idle.
        """
        now_s, before = time.monotonic(), self._headers
        self._headers = headers = self._read_headers()
        self.period_s = int(headers["keep_period_ns"].max()) / 1e9  # it grows in a long run
        launched = headers["events"] != before["events"]
        self._launched_s[launched] = now_s
        if not suspended:
            self._idle_ns += (_awake_ns(headers) - _awake_ns(before)) * (before["version"] > 0)
        self._idle_ns[launched] = 0
        beats = (headers["heartbeat_ns"] != before["heartbeat_ns"]) & (before["version"] > 0)
        self._beat_s[beats] = now_s
        switched = headers[_SWITCHED] != before[_SWITCHED]
        alive = np.array([state is ProcessState.RUNNING for state in self.process_states])
        quiet = now_s - self._beat_s > self.period_s + _JITTER_S
        doubtful = np.flatnonzero(
            switched | np.where(alive, quiet, beats | self._is_stopped())
        ).tolist()
        for process_index in doubtful:
            self.files[process_index] = file = reopened(self.files[process_index])
            self.process_states[process_index] = self._watcher.judge(file) or ProcessState.RUNNING
        if patient:
            known = self._watcher.observe(self.files)
            self.process_states = [known[file.header.id] for file in self.files]

    @property
    def states(self) -> dict[ProcessState, int]:
        counts = Counter(self.process_states)
        counts[ProcessState.NO_RECORD] = max(self.world_size - len(self.files), 0)
        return +counts

    @property
    def world_size(self) -> int:
        return self.world.size

    @property
    def has_joined_a_world(self) -> bool:
        """Whether any of its processes has, since the directory was last read."""
        known = [self.world.records.files[rank].header.joins for rank in self._ranks]
        return bool((self._headers["joins"] > known).any())

    @property
    def weight(self) -> tuple[bool, int, int]:
        """The main world has the greatest."""
        first = self._headers[0]
        return self.world.joined_as is None, int(first["optimizer_steps"]), int(first["events"])

    @property
    def events(self) -> list[int]:
        return list(self._headers["events"].tolist())

    @property
    def irregularities(self) -> int:
        """A count that rises when a rank does what may be a silent fault."""
        return int(self._headers["irregularities"].sum())

    @property
    def goes_on(self) -> bool:
        return (
            ProcessState.RUNNING in self.process_states
            or ProcessState.STOPPED in self.process_states
        )

    @property
    def may_restart(self) -> bool:
        """A rank has crashed, and its launcher isn't known to be gone."""
        return any(
            (state is ProcessState.KILLED or file.header.exit_code)
            and (not is_local(file.header) or os.path.exists(f"/proc/{file.header.parent_pid}"))
            for file, state in zip(self.files, self.process_states, strict=True)
        )

    @property
    def still_s(self) -> float:
        """The longest that a rank which hasn't ended has been seen to launch no op."""
        alive = [
            state in (ProcessState.RUNNING, ProcessState.STOPPED, ProcessState.SAVED)
            for state in self.process_states
        ]
        now_s = time.monotonic()
        return float(now_s - self._launched_s[alive].min(initial=now_s))

    def idle_s(self, ranks: Collection[int]) -> float:
        """How long all of these that still run have been seen to launch no op; 0 if none runs.

        It is counted by their own heartbeats, so it stands still while they are suspended, and
        while their files are not being written.
        """
        process_indices = self._live_indices(ranks)
        return float(self._idle_ns[process_indices].min()) / 1e9 if process_indices else 0

    def has_launched(self, ranks: Collection[int], within_s: float) -> bool:
        """Whether any of these that still runs was seen to launch an op so recently."""
        return bool(
            (self._launched_s[self._live_indices(ranks)] > time.monotonic() - within_s).any()
        )

    def _live_indices(self, ranks: Collection[int]) -> list[int]:
        wanted = set(ranks)
        return [
            process_index
            for process_index, rank in enumerate(self._ranks)
            if rank in wanted
            and self.process_states[process_index] in (ProcessState.RUNNING, ProcessState.STOPPED)
        ]

    def read(self, newest: Newest, process_indices: slice = slice(None)) -> Tables:
        """Tails end where the records stood at the last refresh, so they all cover one stretch."""
        twins = self.world.records.twins
        attempt = Attempt(twins=[] if newest.tail_only else list(map(reopened, twins)))
        for rank, file, now in zip(
            self._ranks[process_indices],
            self.files[process_indices],
            self._headers[list(_MOVING)][process_indices].tolist(),
            strict=True,
        ):
            header = msgspec.structs.replace(file.header, **dict(zip(_MOVING, now, strict=True)))
            attempt.files[rank] = dataclasses.replace(file, header=header)
        states = {
            file.header.id: state
            for file, state in zip(self.files, self.process_states, strict=True)
        }
        states |= {
            each.header.id: self._watcher.judge(each) or ProcessState.RUNNING
            for each in attempt.twins
        }
        world, directory = dataclasses.replace(self.world, records=attempt), self._directory
        return read_world(directory.job, world, states, newest, list(directory.warnings))

    def _is_stopped(self) -> list[bool]:
        """Such a process can be killed without a change in its header."""
        return [state is ProcessState.STOPPED for state in self.process_states]

    def adopt(self, world: World) -> None:
        """Takes the world as the directory now has it, which may be with more ranks."""
        self.world = world
        files = [world.records.files[rank] for rank in sorted(world.records.files)]
        self._ranks = sorted(world.records.files)
        if [each.header.id for each in files] == [each.header.id for each in self.files]:
            return
        self.files, self.process_states = files, [ProcessState.RUNNING] * len(files)
        self.period_s = max(each.header.keep_period_ns for each in files) / 1e9
        self._headers = np.zeros(len(files), layout.HEADER)
        self._launched_s = np.full(len(files), time.monotonic())
        self._beat_s = np.full(len(files), -np.inf)
        self._idle_ns = np.zeros(len(files), np.int64)

    def _read_headers(self) -> np.ndarray:
        """Each is opened anew, since that is when a network file system looks for changes."""
        size, starts = layout.HEADER.itemsize, []
        for process_index, file in enumerate(self.files):
            try:
                descriptor = os.open(file.path, os.O_RDONLY)
                try:
                    start = os.read(descriptor, size)
                finally:
                    os.close(descriptor)
            except OSError:
                start = b""
            whole = len(start) == size and start.startswith(layout.MAGIC)
            starts.append(start if whole else self._headers[process_index].tobytes())
        return np.frombuffer(b"".join(starts), layout.HEADER)


def _awake_ns(headers: np.ndarray) -> np.ndarray:
    """By process, a clock that runs only while it does."""
    return np.asarray(headers["heartbeat_ns"] - headers["suspended_ns"])
