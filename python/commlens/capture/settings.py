"""The environment variables."""

import contextlib
import functools
import os

from commlens.errors import warn

DEFAULT_BUFFER_MB = 64
MIN_BUFFER_MB = 1 / 16
MAX_BUFFER_MB = 16 * 1024

# A job may change directory between its start and its first op.
_start_directory = ""
with contextlib.suppress(OSError):
    _start_directory = os.getcwd()


def disabled() -> bool:
    return _is_on("COMMLENS_DISABLE")


def device_timing() -> bool:
    return _is_on("COMMLENS_DEVICE_TIMING")


def nccl_plugin() -> bool:
    return _is_on("COMMLENS_NCCL_PLUGIN")


def nccl_proxy_detail() -> bool:
    return os.environ.get("COMMLENS_NCCL_PLUGIN", "").lower() == "proxy"


def mirror() -> bool | None:
    """None leaves it to the kind of file system."""
    return _is_on("COMMLENS_MIRROR") if os.environ.get("COMMLENS_MIRROR") else None


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false", "no", "off")


def record_directory() -> str:
    """Empty if the record is to stay in memory."""
    directory = os.environ.get("COMMLENS_DIR")
    return os.path.join(_start_directory, os.path.expanduser(directory)) if directory else ""


def buffer_bytes() -> int:
    return _parse_buffer(os.environ.get("COMMLENS_BUFFER_MB") or str(DEFAULT_BUFFER_MB))


@functools.cache  # so that a bad value is complained of once
def _parse_buffer(text: str) -> int:
    with contextlib.suppress(ValueError):
        if MIN_BUFFER_MB <= float(text) <= MAX_BUFFER_MB:
            return int(float(text) * 2**20)
    warn(
        f"COMMLENS_BUFFER_MB={text!r} is not a number from {MIN_BUFFER_MB} to {MAX_BUFFER_MB}, "
        f"so it is taken as {DEFAULT_BUFFER_MB}"
    )
    return DEFAULT_BUFFER_MB * 2**20
