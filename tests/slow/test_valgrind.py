"""Stops profilers with ops in flight, under valgrind. Stock Gloo errs then too; we must not."""

import re
import shutil
import subprocess
import sys

import pytest

from support import cli

SCRIPT = """
    import sys, torch, torch.distributed as dist
    unguarded_stop = torch.autograd.profiler._disable_profiler
    import commlens
    from support import profiler_races, ranks

    rank, directory = int(sys.argv[1]), sys.argv[2]

    def run(race, name):
        ranks.join_world(rank, 2, f"{directory}/{name}", timeout_s=3000)
        race(rank)
        dist.destroy_process_group()

    for race in profiler_races.RACES:
        run(race, race.__name__)
    # As a stop from C++ is.
    torch.autograd.profiler._disable_profiler = unguarded_stop
    run(profiler_races.restarted, "unguarded")
"""


def our_errors(path):
    errors = re.findall(r"<kind>(Invalid\w+)</kind>(.*?)</stack>", path.read_text(), re.DOTALL)
    innermost = [(kind, re.search(r"<fn>(commlens|c10d)::.*", stack)) for kind, stack in errors]
    return [(kind, frame[0]) for kind, frame in innermost if frame and frame[1] == "commlens"]


def test_no_invalid_access_of_ours(hook_built, tmp_path):
    if not shutil.which("valgrind"):
        pytest.skip("valgrind is not installed")
    script = cli.write_script(tmp_path / "races.py", SCRIPT)
    valgrind = ["valgrind", "--xml=yes", f"--xml-file={tmp_path}/all.xml", "--num-callers=30"]
    valgrind += ["--undef-value-errors=no", "--show-leak-kinds=none", "--freelist-vol=500000000"]
    env = {"PYTHONPATH": str(cli.ROOT / "tests")}
    command = [sys.executable, script]
    with subprocess.Popen([*command, "1", tmp_path], env=cli.environment(env)) as peer:
        try:
            cli.run(*valgrind, *command, 0, tmp_path, env=env, timeout=3000, status=None)
        finally:
            peer.kill()

    assert our_errors(tmp_path / "all.xml") == []
    # Stock Gloo's own fault shows that the races took place, and that valgrind sees them.
    assert "<kind>InvalidWrite" in (tmp_path / "all.xml").read_text()
