"""Run by each Python version: all that can pull a frame from under the sampler, at once."""

import contextlib
import ctypes
import gc
import itertools
import os
import signal
import sys
import threading
import time
import warnings

from probe import library

SECRET = "a value that no record may hold"


def start_threads():
    threads = [threading.Thread(target=recurse, args=(20,)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def recurse(depth=3000, secret=SECRET):
    return recurse(depth - 1) + 1 if depth else 0


def count(depth, items=range(50)):
    yield from count(depth - 1, items) if depth else items


def generate():
    sum(count(30))
    with contextlib.suppress(ZeroDivisionError):
        sorted(count(3), key=lambda number: 1 / (40 - number))


def execute(numbers=itertools.count()):  # noqa: B008
    """Code that takes the place of earlier code, with a name, file and line that agree."""
    number = next(numbers) % 500
    source = "\n" * number + f"def made_{number}(): return sum(n for n in range(3000))"
    names = {}
    exec(compile(source, f"/made/{number}.py", "exec"), names)
    names.pop(f"made_{number}")()


def churn(action, seconds):
    end_s = time.monotonic() + seconds
    while time.monotonic() < end_s:
        action()


def hold_the_gil():
    ctypes.PyDLL(None).usleep(400_000)


def in_the_child():
    library.probe_op()
    time.sleep(0.4)


def on_signal(number, _):
    sys.exit(f"got signal {number}")


for each in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGSEGV}:
    signal.signal(each, on_signal)
sys.setrecursionlimit(5000)
sys.setswitchinterval(0.0005)
warnings.simplefilter("ignore")  # of a fork beside threads
library.probe_op()
actions = start_threads, recurse, generate, execute
for action in actions:
    churn(action, 0.4)
list(count(30, map(time.sleep, [0.4])))  # at full speed, few reads of so deep a chain hold together
hold_the_gil()

signal.signal(signal.SIGCHLD, signal.SIG_DFL)
if (child := os.fork()) == 0:
    in_the_child()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0

# These go on into the interpreter's shutdown.
for action in (recurse, generate, execute, gc.collect):
    threading.Thread(target=churn, args=(action, 600), daemon=True).start()
churn(start_threads, 0.5)
