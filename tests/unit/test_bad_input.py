"""Files that can't be used are named, with the cause, and cost no other rank's events."""

import gzip
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commlens
from commlens.readers.sources import read_tables
from commlens.record import layout
from commlens.record.image import stamps_of
from commlens.views.exports import write_jsonl
from commlens.views.terminal import report_text
from support.cli import ROOT, commlens_cli


def patched(data, at, value):
    return data[:at] + value + data[at + len(value) :]


DAMAGE = {
    "it is empty": lambda data: b"",
    "it is truncated: 5,000 of": lambda data: data[:5000],
    "it is truncated: 7 bytes": lambda data: data[:7],
    "it is not a commlens record": lambda data: b'{"traceEvents": []}',
    "format version 99, newer than": lambda data: patched(data, 16, bytes([99]))[:64],
    "its compressed data is damaged": lambda data: gzip.compress(data)[:-8] + bytes(8),
    "copied as text": lambda data: data.replace(b"\r\n", b"\n"),
    "its header is damaged": lambda data: patched(data, layout.IDENTITY_AT, b"\xc1"),
    "more than the limit of 16 GiB": lambda data: patched(data, 24, b"\xff" * 8),
}


@pytest.fixture
def job(writers, tmp_path):
    paths = []
    for rank in range(3):
        with writers.open(tmp_path, rank=rank, world_size=3) as writer:
            writer.run(seq=1)
        paths.append(writer.path)
    return paths


@pytest.mark.parametrize("cause", DAMAGE)
def test_an_unusable_record_is_named_and_the_others_are_reported(job, tmp_path, cause):
    job[1].write_bytes(DAMAGE[cause](job[1].read_bytes()))

    report = commlens.load(tmp_path).report()
    assert (report.ranks, report.ops[0].count) == ((0, 2), 1)
    assert str(job[1]) in report.warnings[0] and cause in report.warnings[0]
    assert report.warnings[1].startswith("There is no usable record of rank 1,")
    with pytest.raises(commlens.InputError, match=cause):
        commlens.load(job[1])


def test_the_command_warns_of_one_bad_file_and_fails_if_there_is_no_other(job, tmp_path):
    job[1].write_bytes(b"")
    assert (
        f"warning: {job[1]} can't be used: it is empty" in commlens_cli("report", tmp_path).stdout
    )
    done = commlens_cli("report", job[1], "--json", status=2)
    assert (done.stdout, done.stderr) == ("", f"commlens: {job[1]} can't be used: it is empty\n")


def test_stray_files_are_passed_over_and_a_renamed_record_is_found(job, tmp_path):
    (tmp_path / "notes.txt").write_text("run 3")
    (tmp_path / f"._{job[0].name}").write_bytes(b"\0\5\26\7")
    (tmp_path / "checkpoints").mkdir()
    job[2].rename(tmp_path / "last rank")
    report = commlens.load(tmp_path).report()
    assert (report.ranks, report.warnings) == ((0, 1, 2), ())


def test_a_path_without_records_says_why(job, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(commlens.InputError, match="nowhere does not exist"):
        commlens.load(tmp_path / "nowhere")
    with pytest.raises(commlens.InputError, match="empty holds no commlens record"):
        commlens.load(tmp_path / "empty")
    with pytest.raises(commlens.InputError, match="is not a file or directory"):
        commlens.load("/dev/zero")


def test_damaged_events_are_counted_and_the_rest_kept(writers, tmp_path):
    with writers.open(tmp_path) as writer:
        for seq in range(3):
            writer.run(seq=seq)
    kinds = layout.KIND.of(stamps_of(np.fromfile(writer.path, np.uint8)))
    first_event = layout.HEADER_BYTES + (kinds == layout.Kind.EVENT).argmax() * layout.CELL_BYTES
    first_call = first_event + layout.EVENT.fields["call"][1]
    writer.path.write_bytes(patched(writer.path.read_bytes(), first_call, b"\xff\xff\xff\x7f"))
    run = commlens.load(tmp_path)
    assert run.events["seq"].to_list() == [1, 2]
    assert run.warnings == (f"{writer.path} is damaged: 1 event left out",)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """A record with every kind of cell, and a place to write it."""
    original = min((ROOT / "tests/fixtures/format-1").glob("*.commlens"))
    return tmp_path_factory.mktemp("fuzz") / original.name, original.read_bytes()


USED = st.one_of(
    st.integers(16, 72),
    st.integers(layout.IDENTITY_AT, layout.IDENTITY_AT + 100),
    st.integers(layout.HEADER_BYTES, layout.HEADER_BYTES + 56 * layout.CELL_BYTES),
)


@settings(max_examples=400)
@given(st.lists(st.tuples(USED, st.binary(min_size=1, max_size=9)), min_size=1, max_size=6))
def test_no_damage_gives_anything_but_a_report_or_a_message(sample, patches):
    path, data = sample
    for at, value in patches:
        data = patched(data, at, value)
    path.write_bytes(data)
    try:
        report = commlens.load(path).report()
    except commlens.InputError as error:
        assert str(path) in str(error)
        return
    exported = io.BytesIO()
    write_jsonl(read_tables([path]), exported)
    assert exported.getvalue().count(b"\n") == report.events
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["events"] == report.events
    assert json.dumps(commlens.load(path).check().to_dict(), allow_nan=False)
    assert report_text(report).replace("\n", "").isprintable()
