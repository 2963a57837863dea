"""DDP jobs on two Gloo ranks, in which rank 1 is late for a known cause."""

import gc
import multiprocessing
import os
import threading
import time
from collections import Counter
from typing import NamedTuple

import torch
import torch.distributed as dist

from support.slow_jobs import Layers, train

# The cause, and the function that is to be named.
KINDS = {
    "loader": ("data", "decode"),
    "busy_loader": ("data", "decode_busily"),
    "sleep": ("code", "log_slowly"),
    "python": ("code", "tokenise"),
    "matmul": ("code", "augment"),
    "gil": ("code", "hog_the_gil"),
    "gc": ("gc", None),
    "compile": ("compile", None),
    "contention": ("cpu_contention", None),
}


class Injection(NamedTuple):
    kind: str
    seconds: float = 0.05  # a step; a collection and a compilation take what they take
    depth: int = 0  # of the calls around it


def until(seconds, clock=time.monotonic):
    end_s = clock() + seconds
    return iter(lambda: clock() >= end_s, True)


def decode(seconds):
    time.sleep(seconds)


def decode_busily(seconds):
    for _ in until(seconds):
        bytes(50_000).hex()


def log_slowly(seconds):
    time.sleep(seconds)


def tokenise(seconds):
    for _ in until(seconds):
        words = ("a few words " * 300).split()
        sorted(words)


def augment(seconds):
    for _ in until(seconds):
        torch.ones(150, 150) @ torch.ones(150, 150)


def hog_the_gil(seconds):
    for _ in until(seconds):
        sum(range(100_000))


def compute(seconds):
    for _ in until(seconds, time.thread_time):
        sum(range(2000))


def nested(depth, function, *arguments):
    return nested(depth - 1, function, *arguments) if depth else function(*arguments)


class Samples(torch.utils.data.IterableDataset):
    def __init__(self, load):
        self.load = load

    def __iter__(self):
        while True:
            self.load()
            yield 0


def spin_for_ever():
    while os.getppid() != 1:
        sum(range(100_000))


def prepare(injection, slow):
    """What every step is to call."""
    kind, seconds = injection.kind, injection.seconds * slow
    function = globals().get(KINDS[kind][1])
    if KINDS[kind][0] == "data":
        samples = Samples(lambda: nested(injection.depth, function, seconds))
        return iter(torch.utils.data.DataLoader(samples)).__next__

    def on_another_thread():
        helper = threading.Thread(target=function, args=(seconds,), name="helper")
        helper.start()
        helper.join()

    def compile_again():
        torch._dynamo.reset()
        torch.compile(lambda tensor: tensor.sin() + 1, backend="eager")(torch.ones(3))

    heap = [[] for _ in range(int(6e6 * seconds) * (kind == "gc"))]
    if kind == "contention":
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[dist.get_rank() % len(cores)]})
        for _ in range(2 * slow):
            multiprocessing.get_context("fork").Process(target=spin_for_ever, daemon=True).start()
    action = {
        "gil": on_another_thread,
        "gc": lambda: slow and gc.collect() + len(heap),
        "compile": lambda: slow and compile_again(),
        "contention": lambda: compute(injection.seconds / 2),
    }.get(kind, lambda: function(seconds))
    return lambda: nested(injection.depth, action)


def job(rank, injections, steps=20, slow_ranks=(1,)):
    """Returns the seconds that each injection took after the first steps."""
    gc.freeze()
    gc.disable()
    actions = [prepare(each, rank in slow_ranks) for each in injections]
    spent_s = Counter()

    def before(step, _):
        for injection, action in zip(injections, actions, strict=True):
            began_s = time.monotonic()
            action()
            spent_s[injection.kind] += (time.monotonic() - began_s) * (step > 1)

    train(before, layers=Layers(count=2, seconds=0.04), steps=steps)
    for child in multiprocessing.active_children():
        child.kill()
    return spent_s
