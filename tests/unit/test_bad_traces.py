"""Traces and dumps that can't be used are refused, with the cause."""

import gzip
import json
import os
import pickle
import random
import resource
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commlens
from support import cli, traces
from support.garbling import garbled

DOCUMENT = traces.trace(traces.training_rows(0, range(2)))
TRACE = json.dumps(DOCUMENT).encode()
DUMP = traces.dump(
    [traces.entry(0, "all_reduce", 1), traces.entry(1, "send 0->1", 1)], {"0": (1, 0)}
)
OPENING = b'{"traceEvents": [{"name": "a", "args": '


def _with_shared_lists():
    entry = traces.entry(0, "all_reduce", 1, input_sizes=[[1] * 1000] * 1000)
    return traces.dump([entry] * 1000)


def _of_empty_lists(opening, closing):
    return gzip.compress(opening + b"[]," * 10**7 + closing)


BAD = {
    "cut JSON": (lambda: TRACE[: len(TRACE) // 2], "it is truncated"),
    "cut gzip": (lambda: gzip.compress(TRACE)[:-100], "it is truncated"),
    "bad gzip": (lambda: gzip.compress(TRACE)[:30] + bytes(range(256)), "data is damaged"),
    "bad JSON": (lambda: TRACE.replace(b'"dur"', b"dur"), "its JSON is bad"),
    "wrong type": (lambda: TRACE.replace(b'"rank": 0', b'"rank": -4'), "distributedInfo.rank"),
    "deep trace": (lambda: OPENING + b"[" * 10**5 + b"]" * 10**5 + b"}]}", "nested too deeply"),
    "bomb": (lambda: gzip.compress(OPENING) + gzip.compress(b" " * 2**24) * 1000, "inflates past"),
    "huge event": (lambda: OPENING + b'"' + b"x" * 2**26 + b'"}]}', "past the limit of 64 MiB"),
    "cut pickle": (lambda: pickle.dumps(DUMP, 2)[:-40], "it is truncated"),
    "deep pickle": (lambda: b"\x80\x02X\x09\0\0\0pg_config" + b"(" * 10**6, "nested too deeply"),
    "shared lists": (lambda: pickle.dumps(_with_shared_lists(), 2), "expands past the limit"),
    "empty lists": (lambda: _of_empty_lists(OPENING + b"[", b"[]]}]}"), "the limit of"),
    "empty lists in a dump": (
        lambda: _of_empty_lists(b'{"pg_config": {}, "entries": [', b"[]]}"),
        "the limit of",
    ),
    "huge index": (lambda: b"\x80\x02X\x09\0\0\0pg_configr\xff\xff\xff\x7f.", "out of range"),
}


@pytest.mark.parametrize("name", BAD)
def test_it_is_refused_under_a_memory_cap(tmp_path, name):
    make, cause = BAD[name]
    (path := tmp_path / "rank-0.json").write_bytes(make())

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    command = [sys.executable, "-m", "commlens", "report", path]
    done = cli.run(*command, status=2, preexec_fn=cap, env={"POLARS_MAX_THREADS": 2})
    assert done.stderr.startswith(f"commlens: {path} can't be used: ") and cause in done.stderr
    assert done.stderr.count("\n") == 1


def test_one_bad_trace_costs_only_its_rank(tmp_path):
    (tmp_path / "a.json").write_bytes(TRACE)
    (tmp_path / "b.json").write_bytes(TRACE[:-50])
    report = commlens.load(tmp_path).report()
    assert report.ranks == (0,) and "b.json can't be used: it is truncated" in report.warnings[0]


def leaves(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*path, key))


VALUES = st.sampled_from(
    [None, True, -1, 0, 2**31, 2**63, 1e300, -0.5, "", "x", "[1, ...]", [], [[]], [[-1, 2**62]], {}]
)


@settings(max_examples=150)
@given(st.data(), st.sampled_from([DOCUMENT, DUMP]))
def test_no_wrong_value_gives_anything_but_a_result_or_a_message(data, original):
    document = json.loads(json.dumps(original))
    *parents, last = data.draw(st.sampled_from(list(leaves(document))[1:]))
    holder = document
    for key in parents:
        holder = holder[key]
    holder[last] = data.draw(VALUES)
    with tempfile.TemporaryDirectory() as directory:
        path = traces.save(Path(directory, "rank-0.json"), document)
        try:
            report = commlens.load(path).report()
        except commlens.InputError as error:
            assert str(path) in str(error)
        else:
            assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["schema"] == 1


def test_names_and_text_that_a_terminal_would_obey_stay_text(tmp_path):
    hostile = TRACE.replace(b"default_pg", "a\u202e\x9bb".encode()).replace(b'e": "0"', b'e": "7"')
    (tmp_path / "a.json").write_bytes(hostile)
    (tmp_path / os.fsdecode(b"\xff\x1b[2J.json")).write_bytes(TRACE[:-50])
    for command in (["report"], ["report", "--json"], ["check", "--json"], ["export"]):
        done = cli.commlens_cli(*command, tmp_path)
        assert not set(done.stdout + done.stderr) & set("\x1b\x9b\u202e")
        assert "truncated" in done.stdout + done.stderr
        assert command[0] == "check" or "\\u202e" in done.stdout


def test_garbled_bytes_give_a_result_or_a_message(tmp_path):
    for data in (TRACE, pickle.dumps(DUMP, 2)):
        for each in garbled(data, random.Random(0), 100):
            (path := tmp_path / "rank-0.json").write_bytes(each)
            try:
                assert commlens.load(path).check().world_size
            except commlens.InputError as error:
                assert str(path) in str(error)
