"""Run by each Python version: a thread forks a child that polls as filelock does, and stands still.

It prints the child's pid, and both end when the standard input is closed.
"""

import os
import threading
import warnings

from probe import library

POLLING = """
def acquire(path):
    lock_filename = path
    os.read(0, 1)
"""
IN_A_STORE = """
def watched(*keys):
    store_keys = list(keys)
    os.read(0, 1)
"""
exec(compile(POLLING, "/site-packages/filelock/_api.py", "exec"))
exec(compile(IN_A_STORE, "/site-packages/commlens/capture/unseen.py", "exec"))


def prepare():
    if (child := os.fork()) == 0:
        # Its code is made after the fork, so the parent has none at that address.
        exec(compile("\n\nacquire('données.lock')", "/later.py", "exec"))
        os._exit(0)
    print(child, flush=True)
    os.waitpid(child, 0)


warnings.simplefilter("ignore")
library.probe_op()
threading.Thread(target=prepare).start()
globals()["watched"](*"abcdef")
