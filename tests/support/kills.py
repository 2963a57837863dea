"""Real jobs in which one rank, or every rank, is killed under a launcher.

Run as a script it is the job: LAUNCHER VICTIM STEP DELAY_S STORE.
"""

import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import sys
import threading
import time

SIZE = 3
LAUNCHERS = ("spawn", "fork", "torchrun")
EVERYONE = -1


def train(rank, victim, fatal_step, delay_s, store):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=SIZE)
    dist.all_gather_object(pids := [None] * SIZE, os.getpid())
    targets = pids[::-1] if victim == EVERYONE else [pids[victim]]
    weights = torch.ones(200, 200)
    for step in range(10_000):
        if (rank, step) == (0, fatal_step):
            kill = lambda: [os.kill(pid, signal.SIGKILL) for pid in targets]  # noqa: E731
            threading.Timer(delay_s, kill).start()
        time.sleep(0.02)
        weights @ weights
        dist.all_reduce(weights * 0)


def fork_and_sweep(*arguments):
    """The harshest launcher: it sends SIGKILL to the rest as soon as one has ended."""
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=train, args=(rank, *arguments)) for rank in range(SIZE)]
    for rank in ranks:
        rank.start()
    multiprocessing.connection.wait([rank.sentinel for rank in ranks])
    for rank in ranks:
        rank.kill()
    for rank in ranks:
        rank.join()


def killed_job(launcher, seed, directory, *, everyone=False):
    """Returns the victim, and the findings. `launcher` may also be "sweep"."""
    import commlens
    from support import cli

    chance = random.Random(seed)
    victim = EVERYONE if everyone else chance.randrange(SIZE)
    start = (
        [*cli.TORCHRUN, f"--nproc-per-node={SIZE}"] if launcher == "torchrun" else [sys.executable]
    )
    when = chance.randrange(2, 6), chance.uniform(0, 0.03)
    env = {"COMMLENS_DIR": directory, "PYTHONPATH": cli.ROOT / "tests"}
    cli.run(*start, __file__, launcher, victim, *when, directory / "store", env=env, status=None)
    return victim, commlens.load(directory).check().findings


if __name__ in ("__main__", "__mp_main__"):
    import commlens  # noqa: F401

if __name__ == "__main__":
    import torch.multiprocessing

    launcher = sys.argv[1]
    arguments = int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]), sys.argv[5]
    if launcher == "torchrun":
        train(int(os.environ["RANK"]), *arguments)
    elif launcher == "sweep":
        fork_and_sweep(*arguments)
    else:
        torch.multiprocessing.start_processes(train, arguments, SIZE, start_method=launcher)
