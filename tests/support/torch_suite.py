"""Runs the distributed tests that torch's wheel ships on two Gloo ranks, and prints their outcomes.

Each test gets two forks of this process, which takes a tenth of the time of torch's own spawning.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import unittest

os.environ.update(BACKEND="gloo", WORLD_SIZE="2", TEMP_DIR=tempfile.mkdtemp())
for _name in ("barrier", "test_dir"):
    os.mkdir(os.path.join(os.environ["TEMP_DIR"], _name))

import torch._dynamo  # noqa: E402, F401
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

LIMIT_S = 40


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


def run_rank(name, rank, store):
    os.dup2(2, 1)
    test = Tests(name)
    test.rank, test.file_name = rank, store
    suite.dist.init_process_group("gloo", test.init_method, rank=rank, world_size=2)
    test._barrier()
    try:
        getattr(test, name)()
    except unittest.SkipTest:
        os._exit(75)
    test._barrier()
    suite.dist.destroy_process_group()


def passes(name):
    suite.Barrier.init()
    with tempfile.NamedTemporaryFile(delete=False, dir=os.environ["TEMP_DIR"]) as store:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=run_rank, args=(name, n, store.name)) for n in range(2)]
        for rank in ranks:
            rank.start()
        multiprocessing.connection.wait([rank.sentinel for rank in ranks], LIMIT_S)
        for rank in ranks:
            rank.join(0 if any(each.exitcode for each in ranks) else LIMIT_S / 4)
            rank.kill()
            rank.join()
    return all(rank.exitcode == 0 for rank in ranks)


if __name__ == "__main__":
    import multiprocessing.connection
    import shutil

    names = sys.argv[1:] or unittest.defaultTestLoader.getTestCaseNames(Tests)
    wanted = [n for n in names if not getattr(getattr(Tests, n), "__unittest_skip__", False)]
    print(json.dumps([name for name in wanted if passes(name)]))
    shutil.rmtree(os.environ["TEMP_DIR"])
