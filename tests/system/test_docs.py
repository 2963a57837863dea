"""The manual's links lead somewhere, and its `console` blocks do what they show."""

import os
import re
from pathlib import Path

import pytest

from support import cli

PAGES = [*cli.ROOT.glob("*.md"), *sorted((cli.ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```console\n(.*?)^```", re.MULTILINE | re.DOTALL)
FIGURE = re.compile(r"(?<!rank )(?<!Rank )(?<![:\w])\d[\d.,]*(\s+(us|ms|s|[kMG]B/s)\b)?")
ENVIRONMENT = {
    "PATH": f"{Path(cli.COMMLENS).parent}:{os.environ['PATH']}",
    "PET_LOCAL_ADDR": "127.0.0.1",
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


def without_figures(text):
    """Times differ from run to run, and a page may wrap its lines."""
    text = re.sub(rf"\b{re.escape(os.uname().nodename)}\b", "node0", " ".join(text.split()))
    return FIGURE.sub("#", text)


def with_commands():
    for page in PAGES:
        if BLOCK.search(page.read_text()):
            mark = pytest.mark.frameworks if page.stem == "frameworks" else pytest.mark.slow
            yield pytest.param(page, marks=mark, id=page.stem)


@pytest.mark.parametrize("page", list(with_commands()))
def test_the_commands_print_what_the_page_shows(hook_built, tmp_path, page):
    if page.stem == "frameworks":
        pytest.importorskip("transformers", reason="the extra `test-frameworks` is not installed")
    (tmp_path / "examples").symlink_to(cli.ROOT / "examples")
    text = "".join(BLOCK.findall(page.read_text())).replace("\\\n", "")
    for command, _, shown in (each.partition("\n") for each in re.split(r"(?m)^\$ ", text)[1:]):
        done = cli.run(
            "bash", "-c", f"{{ {command}; }} 2>&1", cwd=tmp_path, env=ENVIRONMENT, status=None
        )
        assert done.returncode == 0 or (shown and done.returncode in (1, 75)), done.stdout
        for part in re.split(r"(?m)^ *\.\.\.$", shown):
            assert without_figures(part) in without_figures(done.stdout), done.stdout
