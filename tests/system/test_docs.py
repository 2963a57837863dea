"""The manual's links lead somewhere, it lacks no public name, and its commands do what it shows."""

import dataclasses
import os
import re
from pathlib import Path

import pytest
import typer

import commlens
from commlens.analysis.hangs.findings import Check, Finding
from commlens.analysis.stats.diff import Diff
from commlens.analysis.stats.report import Report
from commlens.analysis.whatif.findings import Slowdown
from commlens.commands.app import app
from commlens.record.events import Event
from support import cli
from support.slurm import slurm

PAGES = [*cli.ROOT.glob("*.md"), *sorted((cli.ROOT / "docs").rglob("*.md"))]
GUIDES = [page for page in PAGES if page.parent.name == "guides"]
REFERENCE = "".join(page.read_text() for page in PAGES if page.parent.name == "reference")
BLOCK = re.compile(r"^```console\n(.*?)^```", re.MULTILINE | re.DOTALL)
FIGURE = re.compile(r"(?<!rank )(?<!Rank )(?<![:\w])\d[\d.,]*(\s+(us|ms|s|[kMG]B/s)\b)?")
ENVIRONMENT = {
    "PATH": f"{Path(cli.COMMLENS).parent}:{os.environ['PATH']}",
    "HF_HUB_OFFLINE": 1,
    "HF_HUB_DISABLE_TELEMETRY": 1,
}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_every_page_that_the_code_names_exists():
    sources = [*(cli.ROOT / "python").rglob("*.py"), *(cli.ROOT / "csrc").rglob("*.h")]
    named = {path for each in sources for path in re.findall(r"docs/\S+\.md", each.read_text())}
    assert named and [path for path in named if not (cli.ROOT / path).exists()] == []


def absent_from_the_reference(names):
    return [name for name in names if not re.search(rf"[^\w-]{name}[^\w-]", REFERENCE)]


def test_the_reference_has_every_option_variable_and_function():
    commands = typer.main.get_command(app).commands
    options = [
        option.opts
        for command in commands.values()
        for option in command.params
        if option.param_type_name == "option" and not option.hidden
    ]
    assert [each for each in options if absent_from_the_reference(each) == each] == []
    assert absent_from_the_reference([*commands, *commlens.__all__]) == []
    sources = "".join(each.read_text() for each in (cli.ROOT / "python").rglob("*.py"))
    variables = set(re.findall(r'"(COMMLENS_[A-Z_]+)"', sources))
    assert variables and absent_from_the_reference(variables) == []


@pytest.mark.parametrize("result", [Event, Report, Slowdown, Check, Finding, Diff])
def test_the_reference_has_every_field(result):
    only_for_views = {"folded_ops", "has_baseline", "steady_steps"}  # the JSON leaves these out
    names = {each.name for each in dataclasses.fields(result)}
    assert absent_from_the_reference(names - only_for_views) == []


def commands_of(page):
    """Each command of the page's `console` blocks, with the output that is shown under it."""
    text = "".join(BLOCK.findall(page.read_text())).replace("\\\n", "")
    return [each.partition("\n")[::2] for each in re.split(r"(?m)^\$ ", text)[1:]]


def test_the_guides_give_no_command_that_is_not_run():
    run = "\n".join(command for page in GUIDES for command, _ in commands_of(page))
    for page in GUIDES:
        assert set(re.findall(r"(?m)^ *```(\w+)", page.read_text())) <= {"console", "python"}, page
        in_prose = re.findall(r"`(commlens [^`]+)`", BLOCK.sub("", page.read_text()))
        assert [each for each in in_prose if each not in run] == [], page


def test_the_guide_quotes_the_pytest_that_is_run():
    guide = (cli.ROOT / "docs/guides/diverging.md").read_text()
    [quoted] = re.findall(r"(?ms)^```python\n(.*?)^```", guide)
    assert quoted in (cli.ROOT / "examples/test_training.py").read_text()


def without_figures(text):
    """Times differ from run to run, and a page may wrap its lines."""
    text = re.sub(rf"\b{re.escape(os.uname().nodename)}\b", "node0", " ".join(text.split()))
    return FIGURE.sub("#", text)


def follow(page, directory, run, env):
    """Runs a page's commands in their order, as its reader would."""
    for name in ("examples", "tests"):
        (directory / name).symlink_to(cli.ROOT / name)
    for command, shown in commands_of(page):
        script = f'cd "$0"; {{ {command}; }} 2>&1'
        done = run("bash", "-c", script, directory, env=ENVIRONMENT | env, status=None)
        assert done.returncode == 0 or (shown and done.returncode in (1, 75)), done.stdout
        for part in re.split(r"(?m)^ *\.\.\.$", shown):
            assert without_figures(part) in without_figures(done.stdout), done.stdout


def on_one_host():
    for page in PAGES:
        if commands_of(page) and page.stem != "cluster":
            mark = pytest.mark.frameworks if page.stem == "frameworks" else ()
            yield pytest.param(page, marks=mark, id=page.stem)


@pytest.mark.parametrize("page", list(on_one_host()))
def test_the_commands_print_what_the_page_shows(hook_built, tmp_path, page):
    if page.stem == "frameworks":
        pytest.importorskip("transformers", reason="the extra `test-frameworks` is not installed")
    follow(page, tmp_path, cli.run, {"PET_LOCAL_ADDR": "127.0.0.1"})


def test_the_cluster_guide_does_under_slurm(hook_built, tmp_path):
    with slurm(tmp_path) as (hosts, env):
        hosts[2].limit("100mbit")
        follow(cli.ROOT / "docs/guides/cluster.md", tmp_path, hosts[0].run, env)
