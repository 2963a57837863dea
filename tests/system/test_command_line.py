"""The help, and completion in real shells."""

import os
import pty
import re
import select
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

from commlens.commands.app import app
from support import cli

COMMANDS = typer.main.get_command(app).commands
# What is typed before the tab, and the word that it completes.
LINES = {
    "repo": "report",
    "check --stuck": "--stuck-after",
    "report --by pur": "purpose",
    "run --on-hang k": "kill",
    "bench --backend gl": "gloo",
    "check --stuck-after 5 first-r": "first-run.json",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_has_every_option_and_no_python_type(name):
    short, long = (CliRunner().invoke(app, [name, flag]) for flag in ("-h", "--help"))
    assert (short.exit_code, short.output) == (0, long.output)
    assert not re.search(r"<[a-zA-Z]|[{}]", short.output)
    for parameter in COMMANDS[name].params:
        is_argument = parameter.param_type_name == "argument"
        assert (parameter.metavar if is_argument else parameter.opts[0]) in short.output


def test_the_usage_is_the_manuals_and_the_jobs_own_flag_stays_its_own(tmp_path):
    usage = cli.commlens_cli("report", "-h").stdout.splitlines()[0]
    assert usage == "Usage: commlens report [OPTIONS] PATH..."
    assert cli.commlens_cli("run", "-o", tmp_path, "echo", "-h").stdout == "-h\n"


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_a_tab_completes_commands_options_values_and_files(tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    for name in ("first-run.json", ".bashrc", ".zshrc"):
        (tmp_path / name).touch()
    path = f"{Path(cli.COMMLENS).parent}:{os.environ['PATH']}"
    env = cli.environment({"HOME": tmp_path, "ZDOTDIR": tmp_path, "PATH": path, "TERM": "xterm"})
    env |= {"EDITOR": "emacs", "VISUAL": "emacs"}  # by which zsh chooses its keys
    cli.run(shell, "-c", "commlens --install-completion && true", env=env)

    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    command = ["setsid", "--ctty", shell, "-i"]
    with subprocess.Popen(command, cwd=tmp_path, env=env, **streams) as process:
        os.close(theirs)

        def answer_to(keys):
            os.write(ours, keys.encode())
            shown, deadline = "", time.monotonic() + 60
            while not (found := re.search(r"answer=(\S*)\r", shown)):
                assert select.select([ours], [], [], max(deadline - time.monotonic(), 0))[0], shown
                shown += os.read(ours, 4096).decode(errors="replace")
            assert "Traceback" not in shown
            return found[1]

        try:
            answer_to("""last() { echo "answer"="${@: -1}"; }; last\n""")
            answer_to("commlens repo\t\x01last \n")  # zsh's first tab only loads the function
            # Ctrl-A goes to the start of the line, so that it is printed and not run.
            completed = {line: answer_to(f"commlens {line}\t\x01last \n") for line in LINES}
        finally:
            process.kill()
            os.close(ours)
    assert completed == LINES
