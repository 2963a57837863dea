"""Stacks and the sampler under each Python version, without torch."""

import ctypes
import functools
import json
import os
import platform
import re
import shutil
import struct
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from commlens.readers.records.file import open_record, read_record
from commlens.record.events import events_of
from commlens.record.layout import BlockedOn, Sampling
from commlens.record.samples import samples_of
from support import cli, native
from support.ranks import wait_until

VERSIONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]
SUPPORT = cli.ROOT / "tests/support"
FRAMES = cli.ROOT / "csrc/python/frames.cpp"
ASAN = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


def find_python(version):
    if version == "{}.{}".format(*sys.version_info):
        return sys.executable
    path = os.pathsep.join([os.environ.get("COMMLENS_TEST_PYTHONS", ""), os.environ["PATH"]])
    python = shutil.which(f"python{version}", path=path)
    if python is None or cli.run(python, "-c", "", status=None).returncode:
        pytest.skip(f"python{version} is not on PATH or COMMLENS_TEST_PYTHONS")
    return python


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Makes the probe for a Python. Only one file depends on that, so the rest is compiled once."""

    keeper = tmp_path_factory.mktemp("probe") / "commlens-keeper"
    patterns = "keeper/*.cpp", "record/storage.cpp", "process/thread_times.cpp"
    sources = [path for each in patterns for path in (cli.ROOT / "csrc").glob(each)]
    whole = native.as_one_source(keeper.with_suffix(".cpp"), sources)
    cli.run("c++", "-std=c++20", "-pthread", f"-I{cli.ROOT / 'csrc'}", whole, "-o", keeper)

    @functools.cache
    def common(flags):
        folders = (cli.ROOT / "csrc" / name for name in ("record", "process", "python"))
        sources = {path for folder in folders for path in folder.glob("*.cpp")} - {FRAMES}
        whole = native.as_one_source(
            tmp_path_factory.mktemp("probe") / "whole.cpp",
            [*sorted(sources), SUPPORT / "site_probe.cpp"],
        )
        return native.compile_library(
            whole.with_suffix(".o"), [whole], "-c", f'-DKEEPER="{keeper}"', *flags
        )

    @functools.cache
    def build(python, flags=(), defines=()):
        include = cli.run(python, "-c", "import sysconfig; print(sysconfig.get_path('include'))")
        output = tmp_path_factory.mktemp("probe") / "probe.so"
        options = f"-I{include.stdout.strip()}", *flags, *defines
        return native.compile_library(output, [FRAMES, common(flags)], *options)

    return build


def events_and_stacks(python, library, directory, **options):
    done = cli.run(python, "-Es", SUPPORT / "site_cases.py", library, directory, **options)
    [record] = (read_record(open_record(path)) for path in directory.glob("*.commlens"))
    return record, json.loads(done.stdout)


@pytest.mark.parametrize("version", VERSIONS)
def test_stacks_are_those_that_python_itself_gives(build, version, tmp_path):
    python = find_python(version)
    record, stacks = events_and_stacks(python, build(python), tmp_path)
    events = events_of(record)
    assert len(stacks) > 800
    assert [event.stack for event in events] == [stack[:256] for stack in stacks]
    sites = [stack[1].rpartition(" ")[0] if stack[1:] else None for stack in stacks]
    assert [event.site for event in events] == [event.user_site for event in events] == sites
    handled = [(each.exception_type, each.exception_site) for each in events if each.exception_type]
    assert handled == [("ZeroDivisionError", "/raises.py:3")]


def test_an_unknown_python_has_no_stacks_and_no_samples(build, tmp_path):
    library = build(sys.executable, defines=("-DPYPY_VERSION",))
    record, _ = events_and_stacks(sys.executable, library, tmp_path)
    assert {(event.site, event.stack) for event in events_of(record)} == {(None, None)}
    assert record.header.sampling is Sampling.UNKNOWN_PYTHON


def sampled_frames(path):
    """Each run of samples, as its stack's frames and its seconds."""
    samples = samples_of(read_record(open_record(path)).image)
    for thread in samples.threads:
        lengths_s = np.diff(thread.start_ns, append=samples.until_ns) / 1e9
        for cell, length_s in zip(thread.stack.tolist(), lengths_s, strict=True):
            stack = samples.stack(cell)
            yield (stack.frames if stack else ()), length_s


def seconds_by_frame(path):
    seconds = Counter()
    for frames, length_s in sampled_frames(path):
        seconds.update(dict.fromkeys(frames, length_s))
    return seconds


@pytest.mark.parametrize("flags", [(), ASAN], ids=["plain", "asan"])
@pytest.mark.parametrize("version", VERSIONS)
def test_the_sampler_survives_what_a_job_does_and_sees_it(build, version, flags, tmp_path):
    python, env = find_python(version), {}
    if flags:
        names = "libasan.so", "libstdc++.so"
        runtimes = (cli.run("c++", f"-print-file-name={name}").stdout.strip() for name in names)
        env = {
            "LD_PRELOAD": " ".join(runtimes),
            "ASAN_OPTIONS": "detect_leaks=0",
            "PYTHONMALLOC": "malloc",
        }
    script = SUPPORT / "sampler_cases.py"
    done = cli.run("setarch", "-R", python, "-s", script, build(python, flags), tmp_path, env=env)
    assert done.stderr == ""

    paths = sorted(
        tmp_path.glob("*.commlens"),
        key=lambda path: read_record(open_record(path)).header.created_ns,
    )
    parent, child = map(seconds_by_frame, paths)
    functions = Counter()
    for frame, seconds in (parent + child).items():
        functions[frame.function] += seconds
        if made := re.fullmatch(r"/made/(\d+).py", frame.file):
            assert frame.function in ("<module>", "<genexpr>", f"made_{made[1]}")
            assert frame.function == "<module>" or frame.line == int(made[1]) + 1
        elif frame.library is None:
            assert frame.file == str(script)
    for name in ("start_threads", "recurse", "count", "execute", "hold_the_gil", "in_the_child"):
        assert functions[name] > 0.1, functions
    assert b"no record may hold" not in paths[0].read_bytes()


@pytest.mark.parametrize("version", VERSIONS)
def test_a_generator_is_sampled_with_its_caller(build, version, tmp_path):
    python, seconds = find_python(version), Counter()
    cli.run(python, "-Es", SUPPORT / "generator_case.py", build(python), tmp_path)
    [path] = tmp_path.glob("*.commlens")
    for frames, length_s in sampled_frames(path):
        seconds[tuple(frame.function for frame in frames)] += length_s
    assert seconds["squares", "<module>"] > 0.1, seconds
    assert seconds["squares",] < 0.1, seconds


def forbid_peeking(action):
    """Installs a seccomp filter that answers process_vm_readv with `action`."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    load_number, jump_if_equal, answer, allow = 0x20, 0x15, 0x06, 0x7FFF0000
    program = (
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, number),
        (answer, 0, 0, action),
        (answer, 0, 0, allow),
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(38, 1, 0, 0, 0) == 0  # no new privileges
    assert prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code))) == 0


@pytest.mark.parametrize("action", [0x50001, 0x80000000, 0x30000], ids=["error", "kill", "trap"])
def test_a_seccomp_filter_against_reading_memory_costs_nothing(build, tmp_path, action):
    forbid = functools.partial(forbid_peeking, action)
    record, stacks = events_and_stacks(
        sys.executable, build(sys.executable), tmp_path, preexec_fn=forbid
    )
    assert record.header.sampling is Sampling.ON
    assert events_of(record)[0].stack == stacks[0]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_forks_stack_and_what_each_thread_waits_for_are_read_under_seccomp(
    build, version, tmp_path
):
    python, kill_process = find_python(version), 0x80000000
    command = [python, "-Es", SUPPORT / "wait_cases.py", build(python), tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def notes():
        paths = tmp_path.glob("[!.]*.commlens")
        waits = (samples_of(read_record(open_record(path)).image).waits for path in paths)
        found = {note.blocked_on: note for each in waits for note in each}
        return found.keys() == {BlockedOn.STORE, BlockedOn.CHILD, BlockedOn.FILE_LOCK} and found

    with subprocess.Popen(command, preexec_fn=lambda: forbid_peeking(kill_process), **pipes) as job:
        child, found = int(job.stdout.readline()), wait_until(notes)
    assert found[BlockedOn.STORE].target == "a, b, c, d, ..."
    assert found[BlockedOn.CHILD].awaited == (child,)
    polling = found[BlockedOn.FILE_LOCK]
    assert (polling.pid, polling.target, job.returncode) == (child, "données.lock", 0)
    assert polling.stack.texts[:2] == (
        "/site-packages/filelock/_api.py:4 acquire",
        "/later.py:3 <module>",
    )
