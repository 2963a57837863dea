"""Run by each Python version: records some ops, and prints Python's own stack of each."""

import _thread
import asyncio
import json
import sys
import threading

from probe import library  # noqa: F401 (the compiled sources below use it)

stacks = []


def record(_):
    frame, stack = sys._getframe(1), []
    while frame:
        stack.append(f"{frame.f_code.co_filename}:{frame.f_lineno} {frame.f_code.co_name}")
        frame = frame.f_back
    stacks.append(stack)


def compiled(source, file):
    names = dict(globals())
    exec(compile(source, file, "exec"), names)
    return names["function"]


probe = compiled("def function(*_): record(library.probe_op())", "/plumbing/ops.py")


class Model:
    probe()

    def __init__(self):
        probe()

    def __getitem__(self, _):
        probe()


def generator():
    yield probe()
    yield probe()


async def coroutine():
    await asyncio.sleep(0)
    probe()


def recurse(depth):
    return recurse(depth - 1) if depth else probe()


recurse(400)
compiled("def function():\n" + "\n" * 700 + " probe()", "/far.py")()
probe(
    "a call",
    "over several lines",
)
for _ in range(200):  # often enough for the interpreter to specialise
    Model()[0]
    [probe() for _ in range(2)]
list(generator())
sorted([1], key=probe)
asyncio.run(coroutine())
thread = threading.Thread(target=lambda: probe())
thread.start()
thread.join()
for index in range(50):  # code objects that take each other's address
    compiled("\n" * index + "def function(): probe()", f"/größe/日本😀{index % 2}.py")()

try:
    compiled("def function(inner):\n probe()\n inner()\n probe()", "/raises.py")(
        compiled("def function(): 1 / 0", "/plumbing/fails.py")
    )
except ZeroDivisionError:
    next(generator())

ran = threading.Event()
_thread.start_new_thread(
    compiled("def function(): record(library.probe_op()); ran.set()", "/plumbing/t"),
    (),
)
ran.wait()
print(json.dumps(stacks))
