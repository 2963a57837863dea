"""What a process is to its owner, and which job of a scheduler's it belongs to."""

import contextlib
import os
import re
import sys
from pathlib import Path

from commlens.capture.settings import SCHEDULER_JOB_IDS

# Ray, vLLM and SGLang retitle their processes, as in "ray::train_task" or "VLLM::Worker_TP0".
_TITLE = re.compile(r"\w+::(\w+?)(?:_[A-Z]+\d+)*\b")


def process_name() -> str:
    """An actor's class, or else the module or script that Python was started with."""
    if ray_job():
        for actor in getattr(
            sys.modules["ray"].get_runtime_context().worker, "actors", {}
        ).values():
            if actor is not None:
                return type(actor).__name__
    with contextlib.suppress(OSError):
        if title := _TITLE.match(os.fsdecode(Path("/proc/self/cmdline").read_bytes())):
            return title[1]
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    return spec.name.removesuffix(".__main__") if spec else script


def ray_job() -> str | None:
    """None unless this process is one of Ray's workers. A driver is not."""
    if "ray._raylet" not in sys.modules or not (ray := sys.modules["ray"]).is_initialized():
        return None
    context = ray.get_runtime_context()
    return f"ray {context.get_job_id()}" if context.worker.mode == ray.WORKER_MODE else None


def scheduler_job() -> str:
    """The same in all worlds of a job, and empty without a scheduler."""
    return ray_job() or next(filter(None, map(os.environ.get, SCHEDULER_JOB_IDS)), "")
