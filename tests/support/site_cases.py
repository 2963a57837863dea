"""Run by each Python version: prints the sites that we find, each beside Python's own."""

import _thread
import asyncio
import ctypes
import json
import sys
import threading

library = ctypes.CDLL(sys.argv[1])
library.probe_setup(b"/plumbing/")
library.probe_site.restype = ctypes.c_char_p
pairs = []


def record(found):
    frame = sys._getframe(2)
    pairs.append([found and found.decode(), f"{frame.f_code.co_filename}:{frame.f_lineno}"])


def compiled(source, file):
    names = dict(globals())
    exec(compile(source, file, "exec"), names)
    return names["function"]


probe = compiled("def function(*_): record(library.probe_site())", "/plumbing/ops.py")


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

ran = threading.Event()
_thread.start_new_thread(
    compiled(
        "def function(): pairs.append([library.probe_site(), None]); ran.set()", "/plumbing/t"
    ),
    (),
)
ran.wait()
print(json.dumps(pairs))
