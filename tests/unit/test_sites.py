"""Call sites under each Python version, without torch."""

import json
import os
import shutil
import sys

import pytest

from support import cli, native

SOURCES = ["csrc/python/call_site.cpp", "csrc/python/frames.cpp", "csrc/record/definitions.cpp"]


def find_python(version):
    if version == "{}.{}".format(*sys.version_info):
        return sys.executable
    path = os.pathsep.join([os.environ.get("COMMLENS_TEST_PYTHONS", ""), os.environ["PATH"]])
    python = shutil.which(f"python{version}", path=path)
    if python is None or cli.run(python, "-c", "", status=None).returncode:
        pytest.skip(f"python{version} is not on PATH or COMMLENS_TEST_PYTHONS")
    return python


def site_pairs(python, directory, *flags):
    include = cli.run(python, "-c", "import sysconfig; print(sysconfig.get_path('include'))").stdout
    sources = [cli.ROOT / path for path in (*SOURCES, "tests/support/site_probe.cpp")]
    library = native.compile_library(
        directory / "probe.so", sources, f"-I{include.strip()}", *flags
    )
    return json.loads(
        cli.run(python, "-I", cli.ROOT / "tests/support/site_cases.py", library).stdout
    )


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_sites_are_the_lines_that_python_itself_gives(version, tmp_path):
    found, true = zip(*site_pairs(find_python(version), tmp_path), strict=True)
    assert len(true) > 800
    assert found == true


def test_an_unknown_python_has_no_sites(tmp_path):
    pairs = site_pairs(sys.executable, tmp_path, "-DPYPY_VERSION")
    assert {found for found, _ in pairs} == {None}
