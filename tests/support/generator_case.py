"""Run by each Python version: a generator that yields far more often than the sampler looks."""

import time

from probe import library

library.probe_op()


def squares():
    for number in range(2000):
        yield number * number


end_s = time.monotonic() + 1.5
while time.monotonic() < end_s:
    sum(squares())
