"""Has NCCL open our profiler plugin, if wanted. NCCL takes one, so the user's comes first."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import torch

from commlens.capture import settings
from commlens.errors import warn

VARIABLE = "NCCL_PROFILER_PLUGIN"
NAME = "commlens"
DEFAULT_LIBRARY = "libnccl-profiler.so"


def offer(extension: Any) -> None:
    if torch.version.hip:
        if settings.nccl_plugin():
            warn("the NCCL plugin is off, since RCCL's kernel times are not in nanoseconds")
        return
    extension.offer_nccl_plugin(settings.nccl_proxy_detail())
    if not settings.nccl_plugin() or os.environ.get(VARIABLE) == NAME:
        return
    if other := _other_plugin():
        warn(f"the NCCL plugin is off, since NCCL takes only one and {other}")
    else:
        os.environ[VARIABLE] = NAME


def _other_plugin() -> str | None:
    """Looks where NCCL would, but opens no library."""
    import ctypes.util

    if os.environ.get(VARIABLE):
        return f"{VARIABLE} is set"
    users = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (users, "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            if re.search(f"(?m)^{VARIABLE}=".encode(), Path(path).read_bytes()):
                return f"{path} names one"
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    on_path = any(os.path.exists(os.path.join(folder, DEFAULT_LIBRARY)) for folder in folders)
    if on_path or ctypes.util.find_library("nccl-profiler"):
        return f"{DEFAULT_LIBRARY} is installed"
    return None
