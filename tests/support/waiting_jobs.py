"""Ways in which a rank waits for something outside its process, and what `check` must say."""

import contextlib
import ctypes
import fcntl
import importlib
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import filelock
import psutil
import torch
import torch.distributed as dist

import commlens
from support.hung_jobs import FOR_EVER_S, STUCK_S
from support.ranks import wait_until

FORK = multiprocessing.get_context("fork")
NOBODY, PR_SET_DUMPABLE = 65534, 4
SLEEP = ["sleep", str(FOR_EVER_S)]


def tokenize(lock):
    with lock:
        pass


def fork_with_a_lock_held(directory, *, fixed=False):
    lock, is_held, forked = threading.Lock(), threading.Event(), threading.Event()

    def load_vocabulary():
        with lock:
            is_held.set()
            fixed or forked.wait()

    loading = threading.Thread(target=load_vocabulary)
    loading.start()
    is_held.wait()
    if fixed:
        loading.join()
    child = FORK.Process(target=tokenize, args=(lock,))
    child.start()
    forked.set()
    child.join()


def decode(index):
    time.sleep(FOR_EVER_S * (index == 1))


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        decode(index)
        return index


def load(directory):
    loader = torch.utils.data.DataLoader(Images(), num_workers=2, multiprocessing_context=FORK)
    list(loader)


def map_in_a_pool(directory):
    FORK.Pool(3).map(decode, range(3), chunksize=1)


def lose_a_task(directory):
    FORK.Pool(2).apply(os._exit, (1,))


def map_in_an_executor(directory):
    list(ProcessPoolExecutor(2, FORK).map(decode, range(2)))


def wait_for_any_child(directory):
    if os.fork() == 0:
        decode(1)
    os.wait()


def join_before_reading(directory):
    results = FORK.Queue()
    child = FORK.Process(target=results.put, args=(bytes(2**20),))
    child.start()
    child.join()


def read_from_a_dead_child(directory):
    results = FORK.Queue()
    FORK.Process(target=lambda: os.kill(os.getpid(), signal.SIGKILL)).start()
    results.get()


def join_a_spawned_child(directory):
    child = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(FOR_EVER_S,))
    child.start()
    child.join(FOR_EVER_S)


def join_through_a_fork_server(directory):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([])
    child = context.Process(target=time.sleep, args=(FOR_EVER_S,))
    child.start()
    child.join()


def join_a_child_that_may_not_be_read(directory):
    """A process that is not dumpable, and its forks, are closed to all but root."""
    importlib.import_module("multiprocessing.popen_fork")  # while Python's files can be read
    if os.getuid() == 0:
        os.setuid(NOBODY)
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    child = FORK.Process(target=decode, args=(1,))
    child.start()
    child.join()


def run_a_shell(directory):
    bystander = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    subprocess.run(f"{' '.join(SLEEP)}; true", shell=True, capture_output=True)
    bystander.kill()


def poll_a_stopped_child(directory):
    child = subprocess.Popen(SLEEP)
    child.send_signal(signal.SIGSTOP)
    child.wait(FOR_EVER_S)


def leave_a_pipe_full(directory):
    subprocess.Popen(["yes"], stdout=subprocess.PIPE).wait()


def hold_locks(directory, files):
    for name, lock in {
        ".flock": fcntl.flock,
        ".lockf": fcntl.lockf,
        ".filelock": fcntl.flock,
    }.items():
        lock(files.enter_context((directory / name).open("w")), fcntl.LOCK_EX)
    (directory / ".held").touch()


def take_with(lock):
    def take(directory):
        wait_until((directory / ".held").exists)
        with (directory / f".{lock.__name__}").open("w") as file:
            lock(file, fcntl.LOCK_EX)

    return take


def take_a_filelock(directory):
    wait_until((directory / ".held").exists)
    filelock.FileLock(directory / ".filelock").acquire()


def take_in_a_child(directory):
    child = FORK.Process(target=take_a_filelock, args=(directory,))
    child.start()
    child.join()


def take_an_abandoned_lock(directory):
    (directory / ".soft").touch()
    filelock.SoftFileLock(directory / ".soft").acquire()


def wait_in_the_store(directory):
    dist.group.WORLD.get_group_store().wait(["saved", "uploaded"])


def sleep_beside_a_logger(directory):
    threading.Thread(target=subprocess.run, args=(SLEEP,), daemon=True).start()
    time.sleep(FOR_EVER_S)


def sleep_after_a_child(directory):
    subprocess.run(["sleep", "1.5"])
    (directory / ".went-on").touch()
    time.sleep(FOR_EVER_S)


class Truth(NamedTuple):
    program: object
    kind: str | None
    processes: tuple = ()  # each one's state, and the function that its stack must have
    advice: str = ""


ASLEEP, HOLDER = ("sleeping", None), "Rank 0 holds that lock while it waits in"
WAITS = {
    "forked with a lock held": Truth(
        fork_with_a_lock_held, "child", (("sleeping", "tokenize"),), "nothing can release that lock"
    ),
    "loader": Truth(load, "loader_worker", (("sleeping", "decode"),), "in decode"),
    "pool": Truth(map_in_a_pool, "pool_worker", (("sleeping", "decode"),), "in decode"),
    "lost task": Truth(lose_a_task, "pool_worker", (("sleeping", "worker"),) * 2, "been lost"),
    "executor": Truth(map_in_an_executor, "pool_worker", (("sleeping", "decode"),), "in decode"),
    "os.wait": Truth(wait_for_any_child, "child", (("sleeping", "decode"),), "in decode"),
    "full queue": Truth(
        join_before_reading, "child", (("sleeping", "_finalize_join"),), "Empty the queue"
    ),
    "dead child": Truth(read_from_a_dead_child, "child", (("zombie", None),), "killed by SIGKILL"),
    "spawned": Truth(join_a_spawned_child, "child", (ASLEEP,), "py-spy"),
    "fork server": Truth(join_through_a_fork_server, "child", (ASLEEP,), "py-spy"),
    "forbidden": Truth(join_a_child_that_may_not_be_read, "child", (ASLEEP,), "may be waiting"),
    "shell": Truth(run_a_shell, "child", (ASLEEP, ASLEEP), "waits for its child"),
    "stopped": Truth(poll_a_stopped_child, "child", (("stopped", None),), "kill -CONT"),
    "full pipe": Truth(leave_a_pipe_full, "child", (ASLEEP,), "That pipe is full"),
    "flock": Truth(take_with(fcntl.flock), "file_lock", (ASLEEP,), HOLDER),
    "lockf": Truth(take_with(fcntl.lockf), "file_lock", (ASLEEP,), HOLDER),
    "filelock": Truth(take_a_filelock, "file_lock", (ASLEEP,), HOLDER),
    "child's lock": Truth(
        take_in_a_child, "child", (("sleeping", "take_a_filelock"), ASLEEP), HOLDER
    ),
    "abandoned lock": Truth(take_an_abandoned_lock, "file_lock", (), ".soft. No holder was seen"),
    "store": Truth(wait_in_the_store, "store", (), "in a store for saved, uploaded."),
    "beside a logger": Truth(sleep_beside_a_logger, None),
    "after a child": Truth(sleep_after_a_child, None),
}


def wait_of(check, rank):
    """What the main thread of a rank that is at fault waits for."""
    stacks = (stack for finding in check.findings for stack in finding.stacks or ())
    waits = (
        each for stack in stacks if stack.thread == "MainThread" for each in stack.outside_waits
    )
    return next((each for each in waits if each.rank == rank), None)


def is_true(wait, truth):
    if wait is None:
        return truth.kind is None
    return (wait.kind, len(wait.processes)) == (truth.kind, len(truth.processes)) and all(
        process.state == state
        and (
            any(f.endswith(f" {name}") for f in process.frames or ())
            if name
            else not process.frames
        )
        for process, (state, name) in zip(wait.processes, truth.processes, strict=True)
    )


def text_of(check):
    from commlens.views.diagnosis import check_text  # only here, so that no rank loads the analysis

    return check_text(check, whole_stacks=True)


def check_when(directory, condition):
    """The first diagnosis of which the condition holds."""
    checks = []

    def holds():
        checks[:] = [commlens.load(directory).check(STUCK_S)]
        return condition(checks[0]) or time.sleep(0.2)

    try:
        wait_until(holds)
    except AssertionError as error:
        raise AssertionError(text_of(checks[0])) from error
    return checks[0]


def assert_the_fork_is_explained(directory, job):
    """Rank 0 is in `fork_with_a_lock_held`. The job is checked live, killed, and checked again."""
    live = check_when(
        directory, lambda check: is_true(wait_of(check, 0), WAITS["forked with a lock held"])
    )
    [child] = psutil.Process(job.processes[0].pid).children()
    kill_with_descendants(job)
    for check in (live, commlens.load(directory).check(STUCK_S)):
        [finding], text = check.findings, text_of(check)
        assert (finding.kind, finding.ranks) == ("missing", (0,)), text
        assert f"process {child.pid}, " in text and "is sleeping, waiting for a lock" in text
        assert "in tokenize" in finding.cause and "spawn" in finding.fix


def kill_with_descendants(job):
    """The ranks go first, so that none sees its child end."""
    alive = [psutil.Process(each.pid) for each in job.processes if each.is_alive()]
    descendants = [child for rank in alive for child in rank.children(recursive=True)]
    job.kill(range(len(job.processes)))
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
