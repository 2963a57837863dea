"""A build in the cache runs only if it is whole, and if no other user could have written it."""

import os
import shutil
from pathlib import Path

import pytest

from commlens.capture import build, cache
from support import cli

JOB = """
    import commlens, torch.distributed as dist
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.barrier()
"""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture(scope="module")
def sound(hook_built):
    return cache.find_or_build().parent.resolve()


@pytest.fixture
def folder(sound, tmp_path, monkeypatch):
    """A build in a cache of its own. Compiling is replaced by copying the sound build."""

    def compile_into(folder, scratch):
        for name in build.BUILT_FILES:
            (folder / name).unlink(missing_ok=True)
            shutil.copy(sound / name, folder)

    monkeypatch.setenv("COMMLENS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "compile_into", compile_into)
    return cache.find_or_build().parent.resolve()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", build.BUILT_FILES)
@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 100), flip_a_bit, Path.unlink])
def test_a_damaged_build_is_built_again(sound, folder, name, damage):
    damage(folder / name)
    assert cache.find_or_build().parent.resolve() == folder
    assert (folder / name).read_bytes() == (sound / name).read_bytes()


@pytest.mark.parametrize("name", [".", *build.BUILT_FILES])
@pytest.mark.parametrize(
    "expose",
    [
        lambda path: path.chmod(0o775),
        lambda path: path.chmod(0o757),
        pytest.param(lambda path: os.chown(path, 54321, -1), marks=needs_root),
    ],
    ids=["group", "all", "owner"],
)
def test_a_build_that_another_user_could_have_written_makes_way_for_ones_own(
    folder, name, expose, capsys
):
    expose(folder / name)
    assert cache.find_or_build().parent.resolve().name == f"{folder.name}-user-{os.geteuid()}"
    assert f"another user could have written {folder / name}" in capsys.readouterr().err


def test_a_keeper_that_others_can_write_is_not_run(folder, tmp_path):
    keeper = folder / build.KEEPER_FILE
    keeper.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    keeper.chmod(0o777)
    (folder / build.CHECKSUMS_FILE).write_text(
        cli.run("sha256sum", *build.BUILT_FILES[:2], cwd=folder).stdout
    )
    assert build.is_intact(folder)
    done = cli.python(JOB, env={"COMMLENS_DIR": tmp_path / "out", "CXX": "no-such-compiler"})
    assert "another user could have written" in done.stderr and not (tmp_path / "ran").exists()


def test_under_a_directory_that_all_can_write_the_build_that_was_checked_is_the_one_that_runs(
    folder, tmp_path
):
    folder.parent.chmod(0o777)
    swap = f"""if True:
        import commlens, os, torch
        os.rename({str(folder)!r}, {str(tmp_path / "moved")!r})
        os.mkdir({str(folder)!r})
    """
    cli.python(f"{swap}\nif True:{JOB}", env={"COMMLENS_DIR": tmp_path / "out"})
    assert len(os.listdir(tmp_path / "out")) == 1


def test_a_wide_umask_makes_no_build_that_is_then_refused(folder):
    shutil.rmtree(folder.parent)
    before = os.umask(0)
    try:
        assert cache.find_or_build().parent.resolve() == folder
    finally:
        os.umask(before)
