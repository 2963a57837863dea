"""`commlens run`, on scripts that know nothing of commlens."""

import os
import pty
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import commlens
from support import cli

pytestmark = pytest.mark.usefixtures("hook_built")

TRAIN = """
    import os, sys, torch, torch.distributed as dist

    def main(rank=-1, store=None):
        size = -1 if store is None else 2
        dist.init_process_group("gloo", store and f"file://{store}", rank=rank, world_size=size)
        dist.all_reduce(torch.ones(4))
        dist.destroy_process_group()

    if __name__ == "__main__":
        {start}
"""
LINE = 7


def train(directory, start="main()"):
    return cli.write_script(directory / "train.py", TRAIN.replace("{start}", start))


def assert_both_ranks_recorded(directory, script):
    run = commlens.load(directory)
    assert run.events.select("rank", "op", "status", "site").rows() == [
        (rank, "all_reduce", "ok", f"{script}:{LINE}") for rank in range(2)
    ]
    return run.report()


def test_torchrun_twice_into_one_directory(tmp_path):
    script = train(tmp_path)
    command = ["run", "--", *cli.TORCHRUN, "--nproc-per-node", 2, script]
    done = cli.commlens_cli(*command, cwd=tmp_path)
    records = tmp_path / "commlens-records"
    assert done.stderr.endswith("commlens: made 2 records; see commlens report commlens-records\n")
    assert assert_both_ranks_recorded(records, script).warnings == ()

    first = {path: path.read_bytes() for path in records.iterdir()}
    cli.commlens_cli(*command, cwd=tmp_path)
    assert {path: path.read_bytes() for path in first} == first
    [warning] = assert_both_ranks_recorded(records, script).warnings
    assert "attempt 2 of 2" in warning
    assert "attempt 1 of 2" in cli.commlens_cli("report", records, "--attempt", 1).stdout


def test_an_elastic_restart_is_a_new_attempt(tmp_path):
    source = """
        import os, sys, torch, torch.distributed as dist
        restart = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        rank = int(os.environ["RANK"])
        store = f"file://{sys.argv[1]}{restart}/store"
        dist.init_process_group("gloo", store, rank=rank, world_size=2)
        for _ in range(restart + 1):
            dist.barrier()
        sys.exit(restart == 0 and rank == 1)
    """
    script = cli.write_script(tmp_path / "train.py", source)
    for restart in range(2):
        (tmp_path / f"meet{restart}").mkdir()
    launch = [*cli.TORCHRUN, "--nproc-per-node", 2, "--max-restarts", 1, script, tmp_path / "meet"]
    cli.commlens_cli("run", "-o", tmp_path / "out", "--", *launch)

    failed, finished = (commlens.load(tmp_path / "out", attempt=n).report() for n in (1, 2))
    assert (failed.ranks, failed.events, finished.ranks, finished.events) == ((0, 1), 2, (0, 1), 4)
    assert "The exit status of rank 1 was not 0" in failed.warnings


def test_mp_spawn(tmp_path):
    script = train(tmp_path, "torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)")
    cli.commlens_cli("run", "-o", tmp_path / "out", sys.executable, script, tmp_path / "store")
    assert assert_both_ranks_recorded(tmp_path / "out", script).warnings == ()


@pytest.mark.parametrize("where", ["outside", "inside"])
def test_mpirun(tmp_path, where):
    if not shutil.which("mpirun"):
        pytest.skip("mpirun is not installed")
    script = train(tmp_path, 'main(int(os.environ["OMPI_COMM_WORLD_RANK"]), sys.argv[1])')
    ours = [cli.COMMLENS, "run", "-o", tmp_path / "out", "--"]
    launchers = [*ours, *cli.mpirun(2)] if where == "outside" else [*cli.mpirun(2), *ours]
    cli.run(*launchers, sys.executable, script, tmp_path / "store", env=cli.MPI_ENVIRONMENT)
    assert assert_both_ranks_recorded(tmp_path / "out", script).warnings == ()


def test_the_users_sitecustomize_and_path_are_kept(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.mine = MINE = 42")
    source = "import sitecustomize, sys; print(mine, sitecustomize.MINE, sys.path)"
    env = {"PYTHONPATH": tmp_path}
    plain = cli.python(source, env=env).stdout
    assert plain.startswith("42 42")
    done = cli.commlens_cli("run", "-o", tmp_path, sys.executable, "-c", source, env=env)
    assert done.stdout == plain
    assert "no operation was recorded" in done.stderr


def test_a_job_that_fails_before_it_records_is_told_why(tmp_path):
    command = sys.executable, "-c", "import time; time.sleep(1.5); exit(3)"
    done = cli.commlens_cli("run", "-o", tmp_path, "--stuck-after", 0.5, *command, status=3)
    assert done.stderr.count("no process has reached init_process_group") == 2


def test_an_environment_without_commlens_borrows_it(tmp_path):
    cli.run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    source = "import sys; print(sys.modules['commlens'].is_enabled())"
    done = cli.commlens_cli("run", "-o", tmp_path, tmp_path / "venv/bin/python", "-c", source)
    assert done.stdout == "True\n"


def test_the_exit_status_and_standard_streams_are_the_commands(tmp_path):
    script = 'read line; echo "$line"; exit 7'
    done = cli.commlens_cli("run", "-o", tmp_path, "sh", "-c", script, input="in\n", status=7)
    assert (done.stdout, done.stderr) == ("in\n", "")
    cli.commlens_cli("run", "-o", tmp_path, "sh", "-c", "kill -KILL $$", status=-signal.SIGKILL)
    done = cli.commlens_cli("run", "-o", tmp_path, "no-such-command", status=2)
    assert done.stderr == "commlens: can't run no-such-command: No such file or directory\n"


COUNTS_SIGNALS = """if True:
    import os, signal, sys
    awaited = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    print(os.getpid(), flush=True)
    while True:
        received = [signal.sigwait(awaited)]
        while more := signal.sigtimedwait(awaited, 0.4):
            received.append(more.si_signo)
        print(*map(int, received), flush=True)
"""


def test_the_job_gets_each_signal_once_and_dies_with_us(tmp_path):
    terminal, theirs = pty.openpty()
    command = ["setsid", "--ctty", cli.COMMLENS, "run", "-o", tmp_path, sys.executable, "-c"]
    with subprocess.Popen([*command, COUNTS_SIGNALS], stdin=theirs, stdout=subprocess.PIPE) as run:
        try:
            job = psutil.Process(int(run.stdout.readline()))

            def to_each_process(_, number):
                for process in [run, *job.parent().children()]:
                    process.send_signal(number)

            for send in (os.kill, os.killpg, to_each_process):
                for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                    send(run.pid, number)
                    assert run.stdout.readline() == b"%d\n" % number, send
            os.write(terminal, b"\x03")
            assert run.stdout.readline() == b"%d\n" % signal.SIGINT
        finally:
            run.kill()
        assert run.stdout.read() == b""  # nothing is left that holds it open


def test_a_signal_that_ends_the_job_gives_its_status(tmp_path):
    command = [cli.COMMLENS, "run", "-o", tmp_path, "sh", "-c", "echo; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
