"""The environment variables."""

import contextlib
import enum
import functools
import os
import re

from commlens.errors import warn

DEFAULT_BUFFER_MB = 64
MIN_BUFFER_MB = 1 / 16
MAX_BUFFER_MB = 16 * 1024

# A job may change directory between its start and its first op.
_start_directory = ""
with contextlib.suppress(OSError):
    _start_directory = os.getcwd()


# Each launcher's names for a process's rank, the world's size, and the same on its host.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
)

# What schedulers call a job, and what they and launchers call one launch within it. All of its
# ranks have the same values.
SCHEDULER_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_JOB_IDS = (*SCHEDULER_JOB_IDS, "SLURM_STEP_ID", "PMIX_NAMESPACE", "TORCHELASTIC_RUN_ID")
RUN_IDS = "COMMLENS_RUN_ID"

profiling = False
"""Whether `commlens.profile` is running."""


def launcher_place() -> tuple[int, int, int, int] | None:
    """The rank, the size, the local rank and the local size."""
    for names in _LAUNCHERS:
        rank, size, local_rank, local_size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            local = (int(text) if text.isdecimal() else 0 for text in (local_rank, local_size))
            return int(rank), int(size), next(local), next(local) or 1
    return None


def job_id() -> str:
    """Empty without a scheduler or a launcher that names its job."""
    return " ".join(filter(None, map(os.environ.get, _JOB_IDS)))


def run_ids() -> str:
    """Of each `commlens run` that this process is under, the innermost first, joined by dashes."""
    return "-".join(re.findall("[0-9a-f]+", os.environ.get(RUN_IDS, "")))


def disabled() -> bool:
    return _is_on("COMMLENS_DISABLE")


class DeviceTiming(enum.IntEnum):
    """Which of a GPU's streams get events with times. csrc/device/policy.h has the same values."""

    OFF = 0
    CALLERS = 1  # those on which the job calls its ops
    GROUPS = 2  # and a group's own
    ALWAYS = 3  # the same, also where hardware queues are few


def device_timing() -> DeviceTiming:
    name = "COMMLENS_DEVICE_TIMING"
    if not (value := os.environ.get(name, "").lower()):
        return DeviceTiming.GROUPS if profiling or nccl_plugin() else DeviceTiming.CALLERS
    if value == "always":
        return DeviceTiming.ALWAYS
    return DeviceTiming.GROUPS if _is_on(name) else DeviceTiming.OFF


def profiler_rows() -> bool:
    return _is_on("COMMLENS_PROFILER_ROWS") or not os.environ.get("COMMLENS_PROFILER_ROWS")


def nccl_plugin() -> bool:
    return _is_on("COMMLENS_NCCL_PLUGIN")


def nccl_proxy_detail() -> bool:
    return os.environ.get("COMMLENS_NCCL_PLUGIN", "").lower() == "proxy"


def sampler() -> bool:
    return _is_on("COMMLENS_SAMPLER") or not os.environ.get("COMMLENS_SAMPLER")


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
