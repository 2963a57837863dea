"""Prints as JSON what commlens has to work with here: `python -m` this. It builds the hook."""

import json
import os
import platform
import shutil
import subprocess
import sys
from typing import Any

import commlens
from commlens.backends import BACKENDS
from commlens.capture import loader

_SETTINGS = ("COMMLENS_", "NCCL_", "TORCH_NCCL_", "CUDA_", "GLOO_")


def _first_line(*command: str) -> str | None:
    if not shutil.which(command[0]):
        return None
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return None if done.returncode else done.stdout.partition("\n")[0]


def _about_torch() -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    backends = [each.name for each in BACKENDS] if dist.is_available() else []
    backends = [name for name in backends if dist.is_backend_available(name)]
    nccl: Any = torch.cuda.nccl.version() if "nccl" in backends else None
    return {
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "nccl": nccl and ".".join(map(str, nccl)),
        "gpus": gpus,
        "backends": backends,
    }


def describe() -> dict[str, Any]:
    facts: dict[str, Any] = {
        "commlens": commlens.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "compiler": _first_line(*os.environ.get("CXX", "c++").split(), "--version"),
        "driver": _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "environment": {key: os.environ[key] for key in os.environ if key.startswith(_SETTINGS)},
    }
    loader.cancel()  # which would only warn of what goes wrong
    try:
        facts |= _about_torch()
        facts["build"] = os.path.realpath(loader.open_extension().__file__ or "")
    except Exception as error:  # whatever it is, the user needs to see it
        facts["error"] = f"{type(error).__name__}: {error}"
    return facts


if __name__ == "__main__":
    sys.stdout.write(f"\n{json.dumps(describe())}")
