"""What recording takes besides time per op: allocations, system calls, memory, disk and start-up.

Fails if an op makes more than the one allocation that its future forces, or a system call that it
wouldn't make anyway; if memory or the file grow; or if importing takes 100 ms. Needs strace.
"""

import argparse
import ctypes
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from tiny_ops import OPS, tiny_op

COUNTED_OPS = 20_000
MARK = "getppid"
COUNTER = """
#include <stddef.h>
void* __libc_malloc(size_t);
long allocations;
void* malloc(size_t bytes) {
  __atomic_add_fetch(&allocations, 1, __ATOMIC_RELAXED);
  return __libc_malloc(bytes);
}
"""
IMPORT = (
    "import time, torch; t = time.perf_counter(); import commlens; print(time.perf_counter() - t)"
)


def count(name: str) -> float:
    op = tiny_op(name)
    for _ in range(1000):
        op()
    allocations = ctypes.c_long.in_dll(ctypes.CDLL(None), "allocations")
    before = allocations.value
    os.getppid()
    for _ in range(COUNTED_OPS):
        op()
    os.getppid()
    return (allocations.value - before) / COUNTED_OPS


def marks_us() -> list[float]:
    """A region and a step while no profile runs, and torch's own mark beside them."""
    import torch

    import commlens

    def enter(mark: Callable[[str], AbstractContextManager[object]]) -> None:
        with mark("eval"):
            pass

    tiny_op(OPS[0])()
    marks = commlens.region, torch.profiler.record_function
    actions = [*(functools.partial(enter, mark) for mark in marks), commlens.step]
    return [statistics.median(timeit.repeat(action, number=10_000)) * 100 for action in actions]


def endure(ops: int, *, new_shapes: bool) -> list[float]:
    """MiB of memory and of file, after half the ops and after all; and the ops counted."""
    import torch
    import torch.distributed as dist

    import commlens

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    tensor, figures = torch.zeros(1), []
    for index in range(1, ops + 1):
        dist.all_reduce(torch.empty(0, index) if new_shapes else tensor)
        if index in (ops // 2, ops):
            [file] = Path(os.environ["COMMLENS_DIR"]).iterdir()
            resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
            figures += [
                resident_pages * os.sysconf("SC_PAGESIZE") / 2**20,
                file.stat().st_size / 2**20,
            ]
    return [*figures, commlens.load(file).report().totals[0].count]


def child(expression: str, *prefix: object, recorded: bool = True, **more: str) -> object:
    source = f"import json, steady_state as s; print(json.dumps(s.{expression}))"
    with tempfile.TemporaryDirectory() as directory:
        env = {"COMMLENS_DIR": directory, "TORCH_FR_BUFFER_SIZE": "0", "GLOO_SOCKET_IFNAME": "lo"}
        command = [*map(str, prefix), sys.executable, "-c", "import commlens; " * recorded + source]
        here = Path(__file__).parent
        return json.loads(subprocess.check_output(command, env=os.environ | env | more, cwd=here))


def calls_in(log: Path) -> Counter[str]:
    """Of the caller's thread, between the last two marks."""
    names = [line.partition("(")[0] for line in log.read_text().splitlines()]
    *_, first, last = (index for index, name in enumerate(names) if name == MARK)
    return Counter(names[first + 1 : last])


def per_op(scratch: Path) -> bool:
    counter, log, met = scratch / "counter.so", scratch / "log", True
    compiler = ["cc", "-shared", "-fPIC", "-o", counter, "-xc", "-"]
    subprocess.run(compiler, input=COUNTER, text=True, check=True)
    for name in OPS:
        allocations, calls = [], []
        for recorded in (False, True):
            strace = ["strace", "-o", log, "-E", f"LD_PRELOAD={counter}"]
            allocations.append(child(f"count({name!r})", *strace, recorded=recorded))
            calls.append(calls_in(log))
        more = allocations[1] - allocations[0]
        new = {call: n for call, n in calls[1].items() if call not in calls[0]}
        print(f"{name}: {more:+.2f} allocations on {allocations[0]:.0f}; new system calls: {new}")
        met &= more < 1.05 and not new
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=10_000_000, help="a tenth with new shapes")
    options = parser.parse_args()
    # On one core an op is several times as quick, as it wakes no other.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    with tempfile.TemporaryDirectory() as scratch:
        met = per_op(Path(scratch))
    for ops, new_shapes in (options.ops, False), (options.ops // 10, True):
        memory, file, last_memory, last_file, total = child(
            f"endure({ops}, new_shapes={new_shapes})"
        )
        print(
            f"{ops:,} ops{' of new shapes' * new_shapes}, over their second half: memory "
            f"{last_memory - memory:+.1f} MiB, file {file:.0f} to {last_file:.0f} MiB; "
            f"{total:,} counted"
        )
        met &= last_memory - memory < 2 and last_file == file and total == ops
    print(
        "region {:.1f} us, record_function {:.1f} us, step {:.1f} us".format(*child("marks_us()"))
    )
    imports_s = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(9)]
    print(f"import after torch: {statistics.median(imports_s) * 1e3:.0f} ms")
    if not met or statistics.median(imports_s) >= 0.1:
        sys.exit("a target is missed")


if __name__ == "__main__":
    main()
