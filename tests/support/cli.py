"""Runs commands as a user would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMMLENS = str(Path(sys.executable).with_name("commlens"))
TORCHRUN = [str(Path(sys.executable).with_name("torchrun")), "--standalone"]
TORCHRUN += ["--local-addr", "127.0.0.1"]
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


def shared_data(name):
    """Real files from other projects, which are kept beside the checkout."""
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"../shared/data/{name} is not there")
    return path


def mpirun(size):
    return ["mpirun", "-n", size, "--oversubscribe", "--bind-to", "none", "--timeout", 120]


def environment(env):
    return {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}


def run(*command, env=None, status=0, timeout=300, **options):
    done = subprocess.run(
        list(map(str, command)),
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def commlens_cli(*arguments, **options):
    return run(COMMLENS, *arguments, **options)


def python(source, **options):
    return run(sys.executable, "-c", textwrap.dedent(source), **options)


def write_script(path, source):
    path.write_text(textwrap.dedent(source))
    return path


def source_of(site):
    path, line = site.rsplit(":", 1)
    return Path(path).read_text().splitlines()[int(line) - 1].strip()


def innermost_line(stack):
    return source_of(stack.frames[0].rpartition(" ")[0])
