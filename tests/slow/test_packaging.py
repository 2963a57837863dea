"""Installs commlens as users do, into an environment of its own, and runs the main job there."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from support import cli
from support.ranks import wait_until

OTHER_TORCH = os.environ.get("COMMLENS_TEST_UPGRADE", "torch==2.14.1")
COMPILING = "compiling the hook"
NO_COMPILER = {"CXX": "no-such-compiler"}


class Installation:
    def __init__(self, home):
        self.home = home
        self.source = home / "source"
        self.bin = home / "venv/bin"
        self.env = {"COMMLENS_CACHE_DIR": home / "cache", "PATH": os.defpath}
        for name in cli.run(
            "git", "ls-files", "-coz", "--exclude-standard", cwd=cli.ROOT
        ).stdout.split("\0")[:-1]:
            if (cli.ROOT / name).exists():
                (self.source / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(cli.ROOT / name, self.source / name)
        commit = ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "all"]
        for arguments in (["init"], ["add", "."], commit):
            cli.run("git", *arguments, cwd=self.source)
        # The first test compiles as users do. The others take half the time without the optimiser.
        compiler = f'#!/bin/sh\nexec {os.environ.get("CXX", "c++")} "$@" -O0\n'
        self.env["CXX"] = cli.write_script(home / "c++", compiler)
        self.env["CXX"].chmod(0o755)
        cli.run(sys.executable, "-m", "venv", home / "venv")
        self.pip("install", f"torch=={torch.__version__.partition('+')[0]}", "--no-compile")

    def run(self, program, *arguments, env=None, **options):
        environment = self.env | (env or {})
        return cli.run(
            self.bin / program, *arguments, env=environment, cwd=self.home, timeout=1800, **options
        )

    def pip(self, *arguments):
        self.run("pip", "--disable-pip-version-check", *arguments)

    def install(self, how, *, isolated):
        options = [] if isolated else ["--no-build-isolation"]
        if not isolated:
            self.pip("install", "setuptools>=64", "wheel", "cmake", "ninja")
        target = f"git+file://{self.source}"
        if how == "wheel":
            wheels = self.home / f"wheels-{isolated}"
            self.pip("wheel", "--no-deps", "-w", wheels, *options, self.source)
            [target] = wheels.iterdir()
        self.pip("uninstall", "-y", "commlens")
        self.pip("install", *options, target)

    def run_main_job(self, env=None):
        """Returns how often the hook was compiled."""
        launch = [self.bin / "torchrun", *cli.TORCHRUN[1:], "--nproc-per-node", 4, "--no-python"]
        job = [self.bin / "python", self.source / "examples/ddp_transformer.py"]
        shutil.rmtree(self.home / "records", ignore_errors=True)
        done = self.run(*launch, *job, env={"COMMLENS_DIR": "records"} | (env or {}))
        assert "commlens::gloo:all_reduce" in done.stdout
        report = json.loads(self.run("commlens", "report", "records", "--json").stdout)
        assert (report["ranks"], report["steps"]["count"]) == ([0, 1, 2, 3], 20)
        return done.stderr.count(COMPILING)


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    home = tmp_path_factory.mktemp("installation")
    yield Installation(home)
    shutil.rmtree(home)  # gigabytes


def test_four_ranks_build_once_even_after_a_builder_was_killed(installation):
    installation.install("git", isolated=True)
    cache = installation.env["COMMLENS_CACHE_DIR"]
    shutil.rmtree(cache, ignore_errors=True)
    command = [installation.bin / "commlens", "build"]
    env = cli.environment(installation.env)
    with subprocess.Popen(command, env=env, start_new_session=True) as builder:
        wait_until(lambda: list(cache.glob("*/building-*/CMakeCache.txt")))
        os.killpg(builder.pid, signal.SIGKILL)

    assert installation.run_main_job({"CXX": os.environ.get("CXX", "")}) == 1
    assert installation.run_main_job(NO_COMPILER) == 0
    assert list(cache.glob("*/building-*")) == []


def test_a_wheel_built_in_isolation(installation):
    installation.install("wheel", isolated=True)
    installation.run("commlens", "build")
    assert installation.run_main_job() == 0


@pytest.mark.parametrize("how", ["git", "wheel"])
def test_without_isolation_the_binary_comes_along(installation, how, tmp_path):
    installation.install(how, isolated=False)
    assert installation.run_main_job(NO_COMPILER | {"COMMLENS_CACHE_DIR": tmp_path}) == 0


def test_upgrading_torch_builds_again(installation):
    if not list(installation.home.glob("venv/lib/*/site-packages/commlens/_binaries")):
        installation.install("wheel", isolated=False)
    installation.pip("install", OTHER_TORCH, "--no-compile")
    assert installation.run_main_job() == 1
