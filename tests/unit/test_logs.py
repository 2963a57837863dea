"""`check` on the log of a job that timed out."""

import gzip
import json
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import commlens
from support import cli
from support.garbling import garbled
from support.logs import PREFIXES, VERSIONS, signalled_line, timeout_lines


def lines_of(ranks, prefix="", **options):
    return [
        prefix.format(rank=rank) + line for rank in ranks for line in timeout_lines(rank, **options)
    ]


def check(directory, lines, newline="\n"):
    (path := Path(directory, "job.log")).write_bytes(newline.join(lines).encode())
    return commlens.load(path).check()


def blamed(result):
    assert all(finding.suspected for finding in result.findings)
    return [(each.kind, each.field, each.ranks, each.waiting) for each in result.findings]


def suspected(result):
    assert not any(finding.ranks for finding in result.findings)
    return [(each.kind, each.suspects, each.waiting) for each in result.findings]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("version", VERSIONS)
def test_the_silent_rank_is_a_suspect_in_every_wording(tmp_path, version, prefix):
    result = check(tmp_path, lines_of([0, 1, 3], PREFIXES[prefix], version=version))
    assert suspected(result) == [("missing", (2,), (0, 1, 3))]
    [finding] = result.findings
    assert (finding.op, finding.seq, finding.waited_s) == ("all_reduce", 812, 600)
    assert result.states == {"timed_out": (0, 1, 3), "silent": (2,)}


@pytest.mark.parametrize(
    ("odd", "kind", "field"),
    [
        ({"op": "BROADCAST"}, "mismatch", "op"),
        ({"elements": 7}, "mismatch", "shape"),
        ({"seq": 811}, "stalled", None),  # in an op that the others have finished
    ],
)
def test_the_rank_that_differs_is_named(tmp_path, odd, kind, field):
    result = check(tmp_path, lines_of([0, 2, 3]) + lines_of([1], **odd))
    assert blamed(result) == [(kind, field, (1,), (0, 2, 3))]


def test_a_rank_that_says_how_far_it_came(tmp_path):
    lines = [*lines_of([0, 1]), signalled_line(2, 811, 811), signalled_line(3, 812, 811)]
    [finding] = check(tmp_path, lines).findings
    assert finding.ranks == (2,) and "had launched only 811 ops" in finding.message


def test_a_rank_that_raised_is_named_with_its_error(tmp_path):
    lines = ["[rank1]: torch.OutOfMemoryError: CUDA out of memory.", *lines_of([0, 2])]
    [finding] = check(tmp_path, lines).findings
    assert (finding.kind, finding.ranks) == ("failed", (1,)) and "out of memory" in finding.message


def test_when_all_time_out_alike_no_rank_is_singled_out(tmp_path):
    result = check(tmp_path, lines_of(range(4)))
    assert blamed(result) == [("stalled", None, (), (0, 1, 2, 3))]
    assert "any above 3 are silent" in result.warnings[-1]
    stated = "node0:1:1 [0] NCCL INFO comm 0x1 rank 0 nranks 6 cudaDev 0 - Init COMPLETE"
    assert suspected(check(tmp_path, [stated, *lines_of(range(4))]))[0][1] == (4, 5)


def test_many_files_and_the_command(tmp_path):
    for name, rank in (("slurm-7.out", 0), ("node1/stderr.log", 1), ("node2.log.gz", 3)):
        text = "\r\n".join(lines_of([rank])).encode()
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    text = cli.commlens_cli("check", tmp_path, status=1).stdout
    assert text.startswith("suspected missing: Ranks 0-1, 3 timed out in all_reduce #812")
    assert "no timeout of rank 2, so it may be" in text and "Possibly:    rank 2" in text
    assert text.endswith("commlens run -o DIR -- COMMAND, and then commlens check DIR.\n")
    assert "only `commlens check` reads" in cli.commlens_cli("report", tmp_path, status=2).stderr


def test_a_log_without_a_timeout_is_no_all_clear(tmp_path):
    with pytest.raises(commlens.InputError, match="no line of NCCL or Gloo about a timeout"):
        check(tmp_path, ["step 1 loss 0.3", "[rank0]: done"])


def test_a_line_is_found_wherever_a_chunk_ends(tmp_path):
    for short in (20, 90, 150):
        lines = ["x" * (2**22 - short), next(timeout_lines(0)), *lines_of([2])]
        assert suspected(check(tmp_path, lines)) == [("missing", (1,), (0, 2))]


@given(st.randoms(use_true_random=False), st.sampled_from(VERSIONS), st.integers(0, 4))
def test_interleaving_and_repeats_change_nothing(draw, version, silent):
    others = tuple(rank for rank in range(6) if rank != silent)
    queues = [lines_of([rank], version=version) for rank in others]
    lines = []
    while queues := [queue for queue in queues if queue]:
        lines += [draw.choice(queues).pop(0)] * draw.randint(1, 2) + ["loss 0.3"]
    with tempfile.TemporaryDirectory() as directory:
        assert suspected(check(directory, lines)) == [("missing", (silent,), others)]


def test_a_garbled_log_gives_a_result_or_a_message(tmp_path):
    text = "\n".join(
        [
            *lines_of([0, 2]),
            signalled_line(1, 3, 2),
            "[rank3]: RuntimeError: [pair.cc:1] Timed out waiting 100ms for recv operation",
            "op.preamble.length <= op.nbytes. 8 vs 4",
            "  rank      : 3 (local_rank: 3)\n  exitcode  : -9 (pid: 7)",
        ]
    ).encode()
    for data in garbled(text, random.Random(0), 300):
        (path := tmp_path / "job.log").write_bytes(data)
        try:
            result = commlens.load(path).check()
        except commlens.InputError:
            continue
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["findings"]


def test_a_log_that_was_copied_from_a_web_page(tmp_path):
    lines = lines_of([0, 1, 3])
    expected = suspected(check(tmp_path, lines))
    copied = [line.replace(" ", "\N{NO-BREAK SPACE}") for line in lines]
    assert expected and suspected(check(tmp_path, copied)) == expected
