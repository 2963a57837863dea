"""Run by each Python version: a generator that yields far more often than the sampler looks."""

import ctypes
import os
import sys
import time

paths = sys.argv[2], "/plumbing/", os.path.dirname(os.__file__) + "/"
ctypes.PyDLL(sys.argv[1]).probe_setup(*map(os.fsencode, paths))
ctypes.CDLL(sys.argv[1]).probe_op()


def squares():
    for number in range(2000):
        yield number * number


end_s = time.monotonic() + 1.5
while time.monotonic() < end_s:
    sum(squares())
