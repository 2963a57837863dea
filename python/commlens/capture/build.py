"""Compiles the extension for the torch that is installed.

setup.py loads this file by itself, so it imports nothing else of commlens.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import TextIO

MODULE_FILE = "_commlens.so"
KEEPER_FILE = "commlens-keeper"  # beside the module
CHECKSUMS_FILE = "SHA256SUMS"
BUILT_FILES = (KEEPER_FILE, MODULE_FILE, CHECKSUMS_FILE)
PACKAGE = Path(__file__).resolve().parents[1]


class BuildError(Exception):
    """The extension can't be built. The message says what to do about it."""


def source_root() -> Path:
    """Where CMakeLists.txt is: inside an installed package, or at the top of a checkout."""
    shipped = PACKAGE / "_sources"
    return shipped if shipped.is_dir() else PACKAGE.parents[1]


def source_files() -> list[Path]:
    """Relative to `source_root()`."""
    root = source_root()
    files = [path for path in (root / "csrc").rglob("*") if path.suffix in (".h", ".cpp")]
    return [Path("CMakeLists.txt"), *sorted(path.relative_to(root) for path in files)]


def build_key() -> str:
    """Names everything that a binary is tied to: the torch build, Python and our source."""
    import torch

    digest = hashlib.sha256(
        f"{torch.version.git_version} {torch.compiled_with_cxx11_abi()}".encode()
    )
    root = source_root()
    for path in source_files():
        digest.update((root / path).read_bytes())
    return (
        f"torch-{torch.__version__}-{sysconfig.get_config_var('SOABI')}-{digest.hexdigest()[:16]}"
    )


def compile_into(folder: Path, scratch: Path | None) -> None:
    """Works in `scratch`, or else the system's temporary directory."""
    tools = find_tools()
    log = folder / "build.log"
    with tempfile.TemporaryDirectory(prefix="building-", dir=scratch) as work:
        configure = [tools["cmake"], "-S", str(source_root()), "-B", work, *cmake_options()]
        began_s = time.monotonic()
        with log.open("w") as output:
            for command in (configure, [tools["cmake"], "--build", work]):
                if _run_with_progress(command, output, began_s):
                    raise BuildError(
                        f"compiling the hook failed; the compiler's output is in {log.resolve()}. "
                        "It needs torch 2.11 or newer, and g++ 11 or newer (CXX picks one)."
                    )
        install(Path(work), folder)
    log.unlink()


def install(work: Path, folder: Path) -> None:
    """Copies what was compiled in `work`. The checksums come last."""
    (work / CHECKSUMS_FILE).write_bytes(_checksums(work))
    for name in BUILT_FILES:
        built = work / name
        built.chmod(built.stat().st_mode & 0o755)
        (folder / name).unlink(missing_ok=True)  # a running job may have the old one mapped
        shutil.copy(built, folder / name)


def is_intact(folder: Path) -> bool:
    """Whether it holds a build, with every byte as it was compiled."""
    try:
        return (folder / CHECKSUMS_FILE).read_bytes() == _checksums(folder)
    except OSError:
        return False


def _checksums(folder: Path) -> bytes:
    """As sha256sum prints them."""
    lines = (
        f"{hashlib.sha256((folder / name).read_bytes()).hexdigest()}  {name}\n"
        for name in (KEEPER_FILE, MODULE_FILE)
    )
    return "".join(lines).encode()


def _run_with_progress(command: list[str], log: TextIO, began_s: float) -> int:
    """On a terminal it shows Ninja's count of finished files, and the time so far."""
    shows = sys.stderr is not None and sys.stderr.isatty()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
        while shows and process.poll() is None:
            counts = re.findall(rb"^\[(\d+)/(\d+)\] [BL]", Path(log.name).read_bytes(), re.M)
            done = "{} of {} steps, ".format(*map(int, counts[-1])) if counts else ""
            line = f"commlens: compiling: {done}{time.monotonic() - began_s:.0f} s"
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
            time.sleep(0.25)
    if shows:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    return process.returncode


def cmake_options() -> list[str]:
    import torch

    return [
        "-GNinja",
        f"-DCMAKE_MAKE_PROGRAM={find_tools()['ninja']}",
        f"-DCOMMLENS_TORCH_DIR={Path(torch.__file__).parent}",
        f"-DCOMMLENS_PYTHON_INCLUDE={sysconfig.get_path('include')}",
        f"-DCOMMLENS_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]


def find_tools() -> dict[str, str]:
    named = os.environ.get("CXX", "").split()[:1]
    if not any(map(shutil.which, named or ["c++", "g++", "clang++"])):
        raise BuildError(
            f"no C++ compiler was found{f' (CXX is {named[0]})' if named else ''}. Install g++ 11 "
            "or newer: `apt install g++`, `dnf install gcc-c++` or `conda install cxx-compiler`."
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError(
            "Python's headers were not found. Install them: `apt install python3-dev` or "
            "`dnf install python3-devel`."
        )
    # pip puts these two beside Python, which is not on PATH unless its environment is activated.
    scripts = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    path = os.pathsep.join([*scripts, *os.get_exec_path()])
    tools = {name: shutil.which(name, path=path) or "" for name in ("cmake", "ninja")}
    if not all(tools.values()):
        raise BuildError("CMake or Ninja was not found. Install them: `pip install cmake ninja`.")
    return tools
