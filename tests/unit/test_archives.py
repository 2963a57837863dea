"""Files as they arrive: packed, compressed, in another encoding, or of a format that isn't read."""

import bz2
import gc
import gzip
import io
import json
import lzma
import os
import pickle
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile

import pytest
from xopen import xopen

import commlens
from commlens.readers import archives
from commlens.readers.records.file import open_record
from support import cli, traces
from support.garbling import garbled


def zstd(data):
    with xopen(packed := _KeptOpen(), "wb", format="zst", threads=0) as file:
        file.write(data)
    return packed.getvalue()


class _KeptOpen(io.BytesIO):
    def close(self):
        pass


def tar_of(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(data, str):
                entry.type, entry.linkname, data = tarfile.SYMTYPE, data, b""
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


def zip_of(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()


def trace_of(rank):
    return json.dumps(traces.trace(traces.training_rows(rank, range(3)), rank)).encode()


def dump_of(rank):
    return pickle.dumps(traces.dump([traces.entry(0, "all_reduce", 1)], {"0": (1, 0)}), 2)


RECORDS = sorted((cli.ROOT / "tests/fixtures/format-3").glob("*.commlens"))
JOBS = {
    "records": {path.name: path.read_bytes() for path in RECORDS},
    "traces": {f"rank-{rank}.json": trace_of(rank) for rank in range(2)},
    "dumps": {f"dump_{rank}": dump_of(rank) for rank in range(3)},
    "export": {"events.jsonl": RECORDS[0].with_name("events.jsonl").read_bytes()},
}
CODECS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd}
PACKERS = {
    "run.tar": tar_of,
    "run.tar.zst": lambda files: zstd(tar_of(files)),
    "download": lambda files: lzma.compress(tar_of(files)),
    "run.zip": lambda files: zip_of(files | {"__MACOSX/._run": b"\0\5\26\7"}),
    "artifact.zip": lambda files: zip_of({"run.tgz": gzip.compress(tar_of(files))}),
}


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """Stands for TMPDIR, which every test must leave empty."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    if any(folder.iterdir()):
        gc.collect()
    assert not list(folder.iterdir())


def write(directory, files):
    directory.mkdir(exist_ok=True)
    for name, data in files.items():
        (directory / name).write_bytes(data)
    return directory


def seen_in(*paths):
    run = commlens.load(*paths)
    return run.events.to_dicts(), run.warnings


@pytest.mark.parametrize("job", JOBS)
def test_a_packed_or_compressed_run_reads_as_its_directory(tmp_path, job):
    files = JOBS[job]
    plain = seen_in(write(tmp_path / "plain", files))
    assert plain[0]
    deep = {f"mnt/.hidden/{'a/' * 9}{name}": data for name, data in files.items()}
    for name, pack in PACKERS.items():
        assert seen_in(write(tmp_path, {name: pack(deep)}) / name) == plain, name
    (last, data), others = list(files.items())[-1], dict(list(files.items())[:-1])
    for suffix, compress in CODECS.items():
        mixed = write(tmp_path / suffix, others | {f"{last}.{suffix}": compress(data)})
        assert seen_in(mixed) == plain, suffix
    by_host = {f"host{at}.zip": zip_of(dict([each])) for at, each in enumerate(files.items())}
    assert seen_in(write(tmp_path / "hosts", by_host)) == plain


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_the_content_tells_the_encoding_and_the_codec(tmp_path, encoding):
    files = JOBS["traces"]
    saved = {
        "rank-0.json": zstd(files["rank-0.json"]),
        "rank-1.json.gz": files["rank-1.json"].decode().encode(encoding),
    }
    assert seen_in(write(tmp_path / "saved", saved)) == seen_in(write(tmp_path / "plain", files))


def test_a_compressed_parquet_export_is_read(tmp_path):
    events = commlens.load(*RECORDS).events
    events.write_parquet(packed := io.BytesIO())
    write(tmp_path, {"events.parquet.xz": lzma.compress(packed.getvalue())})
    assert commlens.load(tmp_path).events["launch_ns"].equals(events["launch_ns"])


SPOILT = {
    "": (lambda data: b"", "it is empty"),
    ".xz": (lambda data: lzma.compress(data)[:-60], "it is truncated"),
    ".lz4": (lambda data: b"\x04\x22\x4d\x18" + data[::2], "compressed with LZ4"),
    ".br": (lambda data: b"\x1b" * 50, "it is no Flight Recorder dump"),
    ".zip": (lambda data: zip_of({"dump_2": data}), "it is an archive beside other input"),
}


@pytest.mark.parametrize("suffix", SPOILT)
def test_a_file_that_is_passed_over_is_named_and_its_rank_is_not_blamed(tmp_path, suffix):
    write(tmp_path, {f"dump_{rank}": dump_of(rank) for rank in range(2)} | {"notes": b"none"})
    [finding] = commlens.load(tmp_path).check().findings
    assert (finding.ranks, finding.suspects) == ((), (2,))

    spoil, cause = SPOILT[suffix]
    write(tmp_path, {f"dump_2{suffix}": spoil(dump_of(2)), "dump_1.md5": b"0f"})
    check = commlens.load(tmp_path).check()
    [warning] = [each for each in check.warnings if str(tmp_path) in each]
    assert warning.startswith(f"{tmp_path}/dump_2{suffix} can't be used") and cause in warning
    [finding] = check.findings
    assert finding.ranks == () and "not known whether rank 2 reached" in finding.message


def test_messages_name_a_member_by_its_archive(tmp_path):
    files = {"rank-0.json": trace_of(0), "rank-1.json": trace_of(1)[:-50], "rank-2.json": "gone"}
    path = write(tmp_path, {"a.zip": zip_of({"b.tar": tar_of(files)})}) / "a.zip"
    assert commlens.load(path).warnings[:2] == (
        f"{path}/b.tar/rank-2.json can't be used: it is a link or a device in an archive",
        f"{path}/b.tar/rank-1.json can't be used: it is truncated",
    )
    path.write_bytes(zip_of({"a.py": b"pass", "b.py": b"pass"}))
    with pytest.raises(commlens.InputError, match=f"{path} holds no commlens record"):
        commlens.load(path)


@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_no_member_is_written_outside_the_scratch_folder(tmp_path, scratch, pack):
    outside = write(tmp_path / "outside", {})
    files = {f"{'../' * 12}{outside}/rank-0.json": trace_of(0), f"{outside}/x": b"x"}
    files |= {"link": str(outside)} if pack is tar_of else {}
    files |= {"link/rank-1.json": trace_of(1), "..\\..\\..\\..\\y": b"y"}
    run = commlens.load(write(tmp_path, {"run": pack(files)}) / "run")
    assert run.report().ranks == (0, 1)
    assert not list(outside.iterdir()) and len(list(scratch.iterdir())) == 1


def _nested(levels):
    return zip_of({"inner.zip": _nested(levels - 1)} if levels > 1 else JOBS["traces"])


def _declaring(size_bytes):
    entry = tarfile.TarInfo("rank-0.json")
    entry.size = size_bytes
    return entry.tobuf()


PAST_LIMITS = {
    "3 archives within each other": lambda: _nested(4),
    "20 members": lambda: tar_of({f"{each}.log": b"" for each in range(21)}),
    "20 members; unpack": lambda: zip_of({f"{each}.log": b"" for each in range(21)}),
    "400 times its size": lambda: zstd(_declaring(2**30)),
    "16 GiB": lambda: _declaring(2**34 + 1) + bytes(2**26),
}


@pytest.mark.parametrize("limit", PAST_LIMITS)
def test_an_archive_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(archives, "MAX_MEMBERS", 20)
    with pytest.raises(commlens.InputError, match=f"{tmp_path}/run.* past the limit of {limit}"):
        commlens.load(write(tmp_path, {"run": PAST_LIMITS[limit]()}) / "run")


@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_checkpoints_are_not_unpacked(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 2**20)
    files = JOBS["traces"] | {"step-9/model.safetensors": bytes(2**21)}
    assert commlens.load(write(tmp_path, {"run": pack(files)}) / "run").report().ranks == (0, 1)


def test_a_garbled_archive_gives_a_result_or_a_message(tmp_path):
    files = JOBS["dumps"]
    for data in (zip_of(files), tar_of(files)[:4096], zstd(tar_of(files))):
        for each in garbled(data, random.Random(0), 25):
            try:
                assert commlens.load(write(tmp_path, {"run": each}) / "run").warnings
            except commlens.InputError as error:
                assert str(tmp_path / "run") in str(error)


def test_the_scratch_folder_goes_even_with_a_killed_process(tmp_path, scratch):
    path = write(tmp_path, {"run.tar": tar_of(JOBS["records"])}) / "run.tar"
    source = "import commlens, sys; run = commlens.load(sys.argv[1]); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", source, path],
        env=os.environ | {"TMPDIR": str(scratch)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        process.stdout.readline()
        assert any(scratch.iterdir())
        process.kill()
    deadline = time.monotonic() + 60
    while any(scratch.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_an_archive_that_is_read_is_not_overwritten(tmp_path):
    path = shutil.make_archive(tmp_path / "run", "gztar", write(tmp_path / "run", JOBS["traces"]))
    done = cli.commlens_cli("export", path, "--format", "jsonl", "-o", path, status=2)
    assert "is part of the input" in done.stderr


OTHER_FORMATS = {
    "report1.nsys-rep": (b"\1\2", "an Nsight Systems report"),
    "report1": (b"NVIDIA Tegra Profiler Report 2024@5@1@113@", "an Nsight Systems report"),
    "report1.sqlite": (b"SQLite format 3\0 CREATE TABLE StringIds", "export of an Nsight"),
    "et_0.json.gz": (
        gzip.compress(b'{"schema": "1.1.1-chakra.0.0.4", "pid": 7, "nodes": [{"id": 1}]}'),
        "a PyTorch execution trace",
    ),
    "node0-pid7.log": (
        b'{"header":{"id":"0x7f","rank":0},"metadata":{"inspector_output_format_version":"v4.0"}}',
        "the output of NCCL Inspector",
    ),
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_another_tools_file_is_refused_as_what_it_is(tmp_path, name):
    data, what = OTHER_FORMATS[name]
    for path in write(tmp_path, {name: data}), tmp_path / name:
        with pytest.raises(commlens.InputError, match=f"{name} can't be used: .*{what}.* instead"):
            commlens.load(path)
    warnings = commlens.load(write(tmp_path, JOBS["traces"])).warnings
    assert not [each for each in warnings if name in each]


def test_a_record_that_is_cut_short_puts_its_rank_at_no_fault(writers, tmp_path):
    for rank in range(2):
        with writers.open(tmp_path, rank=rank, world_size=2) as writer:
            writer.run(seq=1, duration_ns=60 * 10**9, error="Timed out waiting 60000ms for recv")
    packed = gzip.compress(writer.path.read_bytes())
    writer.path.unlink()
    assert [each.ranks for each in commlens.load(tmp_path).check().findings] == [(1,)]

    (path := writer.path.with_suffix(".commlens.gz")).write_bytes(packed[:-9])
    check = commlens.load(tmp_path).check()
    assert check.warnings[0] == f"{path} can't be used: it is truncated"
    assert [each.ranks for each in check.findings] == [()]
    with pytest.raises(commlens.InputError, match="compressed with gzip"):  # as `top` opens it
        open_record(path)


def test_one_ranks_compressed_log_is_read_with_the_others(tmp_path):
    timeout = (
        "[rank{0}]:[E] [Rank {0}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, "
        "OpType=ALLREDUCE, NumelIn=4, NumelOut=4, Timeout(ms)=600000) ran for 600001 milliseconds "
        "before timing out.\n"
    )
    files = {f"rank{rank}.log": timeout.format(rank).encode() for rank in range(3)}
    plain = commlens.load(write(tmp_path / "plain", files)).check()
    files["rank1.log.zst"] = zstd(files.pop("rank1.log"))
    files["rank2.log"] = files["rank2.log"].decode().encode("utf-16")
    assert commlens.load(write(tmp_path / "saved", files)).check() == plain
    assert commlens.load(write(tmp_path, {"logs.zip": zip_of(files)}) / "logs.zip").check() == plain
