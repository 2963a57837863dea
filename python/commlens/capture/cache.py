"""Finds a build of the extension that is safe to run, and makes one where there is none."""

import contextlib
import fcntl
import os
import shutil
import stat
import sys
import time
from pathlib import Path

from commlens.capture import build
from commlens.capture.build import BuildError
from commlens.errors import warn

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_ABOVE_KEEPERS_FDS = 10  # which replace ours before the kernel opens its program


def cache_directory() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("COMMLENS_CACHE_DIR") or os.path.join(caches, "commlens")
    return Path(os.path.expanduser(chosen)).absolute()


def find_or_build() -> Path:
    """The extension module: the wheel's if that matches, and otherwise one from the cache."""
    key = build.build_key()
    # Whoever can write to the package can change this very check, so its owner doesn't matter.
    if build.is_intact(shipped := build.PACKAGE / "_binaries" / key):
        return shipped / build.MODULE_FILE
    cache = Path(os.path.realpath(cache_directory()))
    common, own = cache / key, cache / f"{key}-user-{os.geteuid()}"
    refusals: list[str] = []
    try:
        for folder in (common, own):
            if not folder.exists():
                for earlier in refusals:
                    warn(f"{earlier}, so that build is not used")
                build.find_tools()  # every rank finds out what is missing, without queueing for it
                _make_folder(folder)
            pinned = _pinned(folder)
            if refusal := _refusal(pinned):
                refusals.append(refusal)
            elif build.is_intact(pinned):
                return pinned / build.MODULE_FILE
            elif os.access(pinned, os.W_OK) or folder == own:
                _build_once(pinned, scratch=pinned if pinned == folder else None)
                return pinned / build.MODULE_FILE
    except OSError as error:
        refusals.append(f"can't build in {folder}: {error.strerror}")
    raise BuildError(
        f"{'; '.join(refusals)}. Set COMMLENS_CACHE_DIR to a directory of your own that can be "
        "written to and locked."
    )


def _make_folder(folder: Path) -> None:
    """Closed to other writers, whatever the umask."""
    for each in (*reversed(folder.parents), folder):
        if not each.exists():
            each.mkdir(0o755, exist_ok=True)


def _is_ours_alone(status: os.stat_result, *, as_parent: bool = False) -> bool:
    """In a sticky directory such as /tmp, others can add entries but can't replace ours."""
    is_sticky = as_parent and status.st_mode & stat.S_ISVTX
    return status.st_uid in (0, os.geteuid()) and bool(
        is_sticky or not status.st_mode & _OTHERS_WRITE
    )


def _pinned(folder: Path) -> Path:
    """A path that will always lead to this folder, even if others can rename one above it."""
    if all(_is_ours_alone(each.lstat(), as_parent=True) for each in (folder, *folder.parents)):
        return folder
    opened = os.open(folder, os.O_PATH | os.O_CLOEXEC)
    try:
        return Path(
            f"/proc/self/fd/{fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, _ABOVE_KEEPERS_FDS)}"
        )
    finally:
        os.close(opened)


def _refusal(folder: Path) -> str | None:
    """Why nothing in this folder may be run, if so."""
    for name in (".", *build.BUILT_FILES):
        with contextlib.suppress(FileNotFoundError, PermissionError):  # then it isn't intact
            if not _is_ours_alone(os.lstat(f"{folder}/{name}")):
                return f"another user could have written {folder.resolve() / name}"
    return None


def _build_once(folder: Path, scratch: Path | None) -> None:
    """Of the ranks that arrive together one builds, and the others share its result."""
    build.find_tools()
    failure = folder / "failure.txt"
    earlier_failure = failure.read_text() if failure.exists() else None
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the system lets go of it if we are killed
        if build.is_intact(folder):
            return
        if failure.exists() and (latest := failure.read_text()) != earlier_failure:
            raise BuildError(latest.partition("\n")[2])
        for leftover in folder.glob("building-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        if (folder / build.CHECKSUMS_FILE).exists():
            warn(f"the build in {folder.resolve()} is damaged")
        if sys.stderr is not None:
            print(
                "commlens: compiling the hook for this torch, once (about a minute)",
                file=sys.stderr,
            )
        try:
            build.compile_into(folder, scratch)
        except BuildError as error:
            failure.write_text(f"{time.time_ns()}\n{error}")
            raise
