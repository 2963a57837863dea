"""Drives the real C++ writer from Python, to make records whose truth is known."""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
import time
import uuid
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path

import msgspec
import numpy as np

from commlens.record.layout import HEADER, TIMINGS
from support.cli import ROOT


def compile_library(output, sources, *flags):
    compiler = os.environ.get("CXX", "c++")
    options = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{ROOT / 'csrc'}", *flags]
    subprocess.run([compiler, *options, *sources, "-o", output], check=True)
    return output


def as_one_source(path, sources):
    """Parsing the headers is most of a compilation."""
    path.write_text("".join(f'#include "{each}"\n' for each in sources))
    return path


def on_this_host(*, alive):
    """The identity of a record whose process the kernel knows, or doesn't."""
    return {
        "boot_id": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        "pid_namespace": os.stat("/proc/self/ns/pid").st_ino,
        "pid": os.getpid() if alive else 2**22 + 1,
    }


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("op", "group", "site")),
        ("shape", POINTER(c_int64)),
        ("dimensions", c_int64),
        ("members", POINTER(c_int64)),
        *((name, c_int64) for name in ("size", "rank", "bytes", "launch_ns", "seq", "step")),
        *((name, c_int64) for name in ("timing", "async_op", "seq_aligned")),
        *((name, c_int64) for name in ("peer", "root")),
        *((name, c_char_p) for name in ("dtype", "reduce_op", "device")),
        *((name, c_int64) for name in ("end_ns", "future_taken")),
        ("thread", c_char_p),
    )


_text = functools.cache(lambda text: ctypes.create_string_buffer(text.encode()))


def launch_table(events):
    """For `Writer.run_table`, with the fields that are the same on every rank filled in."""
    table = np.zeros(len(events), [(name, np.int64) for name, _ in _Launch._fields_])
    for name in ("op", "group", "site"):
        table[name] = [ctypes.addressof(_text(event[name])) for event in events]
    for name in ("bytes", "seq", "step", "async_op", "future_taken"):
        table[name] = [event.get(name, 0) for event in events]
    table["seq_aligned"], table["root"] = 1, -1
    return table


class Writers:
    def __init__(self, directory, *flags):
        names = [
            "definitions",
            "history",
            "recent_steps",
            "update_log",
            "ring",
            "sample_log",
            "stack",
            "storage",
            "totals",
            "writer",
        ]
        sources = [ROOT / f"csrc/record/{name}.cpp" for name in names]
        sources.append(ROOT / "tests/support/writer_shim.cpp")
        # Every worker of every run of pytest needs it, so the first leaves it for the others.
        digest = hashlib.sha256(repr(flags).encode())
        for path in (*sources, *sorted(ROOT.glob("csrc/record/*.h"))):
            digest.update(path.read_bytes())
        self.path = ROOT / f"build/shims/{digest.hexdigest()[:16]}.so"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.path.exists():
                whole = as_one_source(directory / "shim.cpp", sources)
                compile_library(self.path.with_suffix(".part"), [whole], *flags).rename(self.path)

    def open(self, directory, **options):
        return Writer(self.path, directory, **options)


class Writer:
    def __init__(self, library, directory, rank=0, world_size=1, limit_bytes=2**20, **identity):
        self._shim = ctypes.CDLL(str(library))
        self._shim.shim_open.restype = c_void_p
        self.rank, self.world_size = rank, world_size
        self._everyone, self._members = range(world_size), {}
        fields = {
            "id": uuid.uuid4().hex,
            "rank": rank,
            "world_size": world_size,
            "host": "host",
            "pid": 100 + rank,
            "parent_pid": 99,
            "boot_id": "boot",
            "time_namespace_offset_ns": 0,
            "started_unix_ns": 0,
            "created_ns": time.monotonic_ns() + identity.get("time_namespace_offset_ns", 0),
            "created_unix_ns": time.time_ns(),
            "rendezvous": "port 29500",
            "restart": 0,
            "late_import": False,
            "pid_namespace": 0,
            "address": "",
            "job_id": "",
            "run_ids": "",
        } | identity
        packed = msgspec.msgpack.encode(
            [value.encode() if isinstance(value, str) else value for value in fields.values()]
        )
        self.path = directory / f"rank-{rank}.{fields['id']}.commlens"
        self._writer = c_void_p(
            self._shim.shim_open(
                bytes(self.path), c_size_t(limit_bytes), packed, c_size_t(len(packed))
            )
        )

    def begin(
        self,
        op="all_reduce",
        *,
        group="default",
        members=None,
        shape=(4,),
        size_bytes=16,
        site="train.py:1",
        launch_ns=0,
        seq=-1,
        step=0,
        timing="future",
        async_op=False,
        future_taken=False,
        seq_aligned=True,
        peer=-1,
        root=-1,
        dtype="float32",
        reduce_op=None,
        device="cpu",
        thread=None,
    ):
        members = members or self._everyone
        if id(members) not in self._members:
            self._members[id(members)] = members, np.array(members, np.int64)
        launch = _Launch(
            *(text.encode() for text in (op, group, site)),
            (c_int64 * len(shape))(*shape),
            len(shape),
            self._members[id(members)][1].ctypes.data_as(POINTER(c_int64)),
            *(len(members), self.rank, size_bytes, launch_ns, seq, step),
            *(TIMINGS.index(timing), async_op, seq_aligned, peer, root),
            *(text and text.encode() for text in (dtype, reduce_op, device)),
            future_taken=future_taken,
            thread=thread and thread.encode(),
        )
        ticket = (c_uint64 * 3)()
        self._shim.shim_begin(self._writer, ctypes.byref(launch), ticket)
        return ticket

    def end(self, ticket, end_ns=-1, error=None, blocked_ns=-1):
        error = error and error.encode()
        self._shim.shim_end(self._writer, ticket, c_int64(end_ns), error, c_int64(blocked_ns))

    def run(self, op="all_reduce", *, duration_ns=1000, launch_ns=0, error=None, **fields):
        blocked_ns = fields.pop("blocked_ns", -1 if fields.get("async_op") else launch_ns)
        ticket = self.begin(op, launch_ns=launch_ns, **fields)
        self.end(ticket, launch_ns + duration_ns, error, blocked_ns)

    def run_table(self, table):
        self._shim.shim_run_table(self._writer, c_void_p(table.ctypes.data), c_size_t(len(table)))

    def flood(self, first, count):
        self._shim.shim_flood(self._writer, c_int64(first), c_int64(count))

    def beat(self):
        self._shim.shim_beat(self._writer)

    def step(self, steps, end_ns):
        self._shim.shim_step(self._writer, c_uint64(steps), c_int64(end_ns))

    def range(self, name, start_ns, end_ns, round=0, optimizer=0):
        times = c_int64(start_ns), c_int64(end_ns)
        self._shim.shim_range(self._writer, name.encode(), *times, c_uint64(round), optimizer)

    def set_up(self, op, start_ns, members=(), place=0):
        ticket, listed = (
            (c_uint64 * 3)(),
            ((c_int64 * len(members))(*members), c_size_t(len(members))),
        )
        numbers = c_int64(self.world_size), *listed, c_uint64(place), c_int64(start_ns)
        self._shim.shim_set_up(self._writer, op.encode(), *numbers, ticket)
        return ticket

    def end_set_up(self, ticket, end_ns, error=None):
        self._shim.shim_end_set_up(self._writer, ticket, c_int64(end_ns), error and error.encode())

    def sample(self, lines, last_ns, now_ns, thread=1, cpu_ns=0, wait_ns=0):
        stack = (c_int32 * len(lines))(*lines), c_size_t(len(lines))
        times = map(c_int64, (last_ns, now_ns, cpu_ns, wait_ns))
        self._shim.shim_sample(self._writer, thread, *stack, *times)

    def optimizer_step(self, round, end_ns, optimizer=1):
        self.range("Optimizer.step#SGD.step", end_ns - 1000, end_ns, round, optimizer)

    def close(self, exit_code=0):
        """Without an exit code, as if the process had been killed."""
        self._shim.shim_close(self._writer, c_int32(-1 if exit_code is None else exit_code))
        return self.path

    def leave(self, seen_ns, exit_code=None, unix_offset_ns=0):
        """Closes the record with its last heartbeat at a simulated time."""
        header = np.memmap(self.close(exit_code), HEADER, "r+", shape=1)
        header["heartbeat_ns"], header["heartbeat_unix_ns"] = seen_ns, seen_ns + unix_offset_ns

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
