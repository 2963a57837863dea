"""Jobs that do unusual things with their process, and must find it as it would be without us."""

import os
import shutil
import subprocess
import sys
import sysconfig

import psutil
import pytest

import commlens
from support import cli
from support.ranks import wait_until

pytestmark = pytest.mark.usefixtures("hook_built")

JOIN = """
import ctypes, os, sys, time, torch, torch.distributed as dist
{before}
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
"""
AS_INIT = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


def job(source, before="import commlens"):
    return [sys.executable, "-c", JOIN.format(before=before) + "if True:" + source]


def require(*prefix):
    if refusal := cli.run(*prefix, "true", status=None).stderr:
        pytest.skip(f"this needs root: {refusal.strip()}")
    return prefix


@pytest.mark.parametrize("role", ["init", "subreaper"])
def test_a_rank_that_adopts_orphans_has_no_child_of_ours_to_wait_for(tmp_path, role):
    source = """
        child = os.fork() or os._exit(0)
        assert os.wait() == (child, 0)
        try:
            os.wait()
        except ChildProcessError:
            dist.barrier()
    """
    prefix = require(*AS_INIT) if role == "init" else ()
    adopt = "import commlens" + "; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)" * (role == "subreaper")
    cli.run(*prefix, *job(source, adopt), env={"COMMLENS_DIR": tmp_path}, timeout=60)
    assert commlens.load(tmp_path).events["op"].to_list() == ["all_reduce", "barrier"]


def test_run_as_a_containers_first_process_leaves_no_zombies(tmp_path):
    script = "for n in 1 2 3; do (sleep 0.1 &); done; sleep 0.5; echo; read line"
    command = [*require(*AS_INIT), cli.COMMLENS, "run", "-o", tmp_path, "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as outer:
        outer.stdout.readline()
        [run] = psutil.Process(outer.pid).children()
        wait_until(lambda: len(run.children()) == 2)  # the command, and the witness of signals
        outer.communicate(b"\n")
    assert outer.returncode == 0


def test_standard_streams_that_are_closed_stay_so_and_spoil_no_record(tmp_path):
    source = """
        for stream in (1, 2):
            try:
                os.write(stream, bytes(5000))
            except OSError:
                pass
        dist.barrier()
        sys.exit(7 if (sys.stdin, sys.stdout, sys.stderr) == (None,) * 3 else 1)
    """
    closed = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "-"]
    cli.run(*closed, cli.COMMLENS, "run", "-o", tmp_path, *job(source, ""), status=7)
    assert commlens.load(tmp_path).events["op"].to_list() == ["all_reduce", "barrier"]


def test_a_job_that_needs_every_thread_that_its_limit_allows(tmp_path):
    source = """
        import threading
        go = threading.Event()
        for _ in range(40 - len(os.listdir("/proc/self/task"))):
            threading.Thread(target=go.wait, daemon=True).start()
        dist.barrier()
        go.set()
    """
    # Root has no such limit. This user may read what root can, and is held to it.
    as_user = [
        "setpriv",
        "--reuid=54321",
        "--inh-caps=+dac_override",
        "--ambient-caps=+dac_override",
    ]
    limited = [*require(*as_user), "prlimit", "--nproc=40"]
    assert "can't start" in cli.run(*limited, *job(source.replace("40", "41"), ""), status=1).stderr
    done = cli.run(*limited, cli.COMMLENS, "run", "-o", tmp_path / "out", *job(source, ""))
    assert done.stderr.count("`ulimit -u` allows only") == 2


def test_what_we_wrap_behaves_as_the_original():
    source = """
        import cloudpickle, pickle, threading

        class Nameless(threading.Thread):
            name = property(lambda self: 1 / 0)

        class Uninitialised(threading.Thread):
            def __init__(self):
                pass

        class Holder:
            leave, stop = os._exit, torch.autograd._disable_profiler

        Nameless(target=int).start()
        threading.Thread.start(self=threading.Thread(target=int))
        for refused in (Uninitialised().start, lambda: os._exit(2**40), lambda: os._exit("0")):
            try:
                refused()
            except Exception as error:
                print(repr(error))
        wrapped = os._exit, Holder().stop, threading.Thread.start, dist.init_process_group
        print([pickle.loads(cloudpickle.dumps(each)) is each for each in wrapped], flush=True)
        Holder().leave(status=5)
    """
    stock = cli.run(*job(source, ""), status=5).stdout
    assert cli.run(*job(source), status=5).stdout == stock and stock.count("Error") == 3


@pytest.mark.parametrize(
    "source",
    [
        f"os.execv({shutil.which('sleep')!r}, ['sleep', '0.5'])",
        "dist.destroy_process_group(); os.closerange(3, 999); time.sleep(0.5); os._exit(0)",
    ],
    ids=["exec", "closes its descriptors"],
)
def test_a_rank_that_lets_go_of_its_keeper_was_not_killed(tmp_path, source):
    cli.run(*job(f" {source}"), env={"COMMLENS_DIR": tmp_path})
    check = commlens.load(tmp_path).check()
    assert (check.findings, check.states) == ((), {"exited": (0,)})


def test_importing_again_after_the_modules_were_dropped(tmp_path):
    source = """
        for name in [each for each in sys.modules if each.startswith("commlens")]:
            del sys.modules[name]
        start = __import__("threading").Thread.start
        import commlens
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        commlens.step()
        dist.barrier()
        assert start is __import__("threading").Thread.start
        print([(event.op, event.step) for event in commlens.events()])
    """
    done = cli.run(*job(source), env={"COMMLENS_DIR": tmp_path})
    assert done.stdout.endswith("[('all_reduce', 0), ('barrier', 1)]\n")
    assert "commlens" not in done.stderr and len(os.listdir(tmp_path)) == 1


@pytest.mark.skipif(
    not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this Python is not free-threaded"
)
def test_a_free_threaded_python_keeps_its_gil_off():
    done = cli.run(*job(" print(len(commlens.events()), sys._is_gil_enabled())"))
    assert done.stdout.endswith("1 False\n")
