"""Makes the most of a short time on a machine with a GPU. `make test-gpu` runs it.

Every part runs whatever became of those before it, the most telling first. A stage ends within
eight minutes and needs no other. The logs and records go into one archive, and test_records.py
analyses that elsewhere. Nothing here needs a network, and only the last stage needs Polars.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
STAGE_LIMIT_S = 450
PLUGIN = {"COMMLENS_NCCL_PLUGIN": "1"}
ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}


def stages(backend, results):
    """Each part's name, its command, its environment, and the seconds that it may take."""

    def training(name, kind, env):
        command = [sys.executable, ROOT / "tests/gpu/training.py", kind, backend, results / name]
        return name, command, {"COMMLENS_DEVICE_TIMING": "1"} | env, 100

    def tests(name, *options):
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-v", *options]
        return name, command, {}, STAGE_LIMIT_S

    def benchmark(part):
        return part, [sys.executable, ROOT / "benchmarks/gpu.py", backend, part], {}, 200

    native = ["make", "backend-cpp", f"BACKENDS={backend}", f"PYTHON={sys.executable}"]
    return {
        "training": [
            training("ddp", "ddp", {}),
            training("fsdp", "fsdp", {}),
            training("hang", "hang", {}),
            training("ddp-without-us", "ddp", {"COMMLENS_DISABLE": "1"}),
            training("fsdp-without-us", "fsdp", {"COMMLENS_DISABLE": "1"}),
            training("fsdp-plugin", "fsdp", PLUGIN),
            training("hang-plugin", "hang", PLUGIN),
            training("hang-one-queue", "hang", ONE_QUEUE),
        ],
        "times": [benchmark("durations"), benchmark("op"), benchmark("step")],
        "events": [tests("events", "tests/backends/test_events.py", "-k", backend)],
        "failures": [tests("failures", "tests/backends/test_nccl.py")],
        "native": [("native", native, {}, STAGE_LIMIT_S)],
        "jobs": [tests("jobs", "tests/nccl/test_jobs.py")],
        "commands": [tests("commands", "tests/nccl/test_commands.py")],
    }


def run_part(command, env, limit_s, log):
    """Says how it went. Whatever it has started is ended with it."""
    if limit_s < 1:
        return "not run: its stage was out of time"
    with log.open("wb") as output:
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | env, **options)
    try:
        status = process.wait(limit_s)
    except subprocess.TimeoutExpired:
        return "failed: it was out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"failed with status {status}" if status else "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="nccl", help="gloo rehearses without a GPU")
    parser.add_argument("--archive", type=Path, required=True, help="ends in .tar.gz")
    parser.add_argument("stages", nargs="*", help=", ".join(stages("", ROOT)))
    arguments = parser.parse_args()
    results = Path(str(arguments.archive.absolute()).removesuffix(".tar.gz"))
    results.mkdir(parents=True, exist_ok=True)
    known = stages(arguments.backend, results)
    if unknown := set(arguments.stages) - set(known):
        parser.error(f"there is no stage {unknown.pop()}")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", PYTHONUNBUFFERED="1")

    outcomes = {}
    machine = "machine", [sys.executable, "-m", "commlens.workloads.machine"], {}, STAGE_LIMIT_S
    for stage in arguments.stages or known:
        until_s = time.monotonic() + STAGE_LIMIT_S
        for name, command, env, limit_s in (machine, *known[stage]):  # the first builds the hook
            shutil.rmtree(results / name, ignore_errors=True)
            log, began_s = results / f"{name}.log", time.monotonic()
            outcomes[name] = run_part(command, env, min(limit_s, until_s - began_s), log)
            print(f"{stage}: {name} {outcomes[name]} in {time.monotonic() - began_s:.0f} s")
            if log.exists() and (outcomes[name] != "passed" or stage == "times"):
                print(*log.read_text(errors="replace").splitlines()[-25:], sep="\n", flush=True)
        summary = {"backend": arguments.backend, "outcomes": outcomes}
        (results / f"{stage}.json").write_text(json.dumps(summary))
        shutil.make_archive(str(results), "gztar", results)
    print(f"The logs and records are in {results}.tar.gz; tests/gpu/test_records.py analyses them.")
    sys.exit(any(outcome != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
