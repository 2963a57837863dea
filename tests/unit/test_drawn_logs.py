"""`check` on logs and dumps that torch wrote on the emulated GPU, of faults that are known."""

import pytest

import commlens
from support.drawn_logs import (
    CULPRITS,
    CUT_LINK,
    FOLDER,
    draw_dumps,
    draw_log,
    guilty_in,
)


def findings_in(path):
    try:
        return commlens.load(path).check().findings
    except commlens.InputError:  # nothing that tells of the failure is left
        return ()


def names_the_truth(drawn, findings):
    if drawn.name.endswith("cut"):
        return any(each.link and (each.link.rank, each.link.peer) == CUT_LINK for each in findings)
    return any(drawn.guilty <= {*each.ranks, *each.suspects} for each in findings)


def misjudged(draw, seeds, directory):
    """Returns the draws that blame an innocent rank, and those that miss what they could show."""
    blaming, missing, provable = [], [], 0
    for seed in seeds:
        drawn = draw(seed, directory / str(seed))
        findings = findings_in(directory / str(seed))
        if {rank for each in findings for rank in each.ranks} - drawn.guilty:
            blaming.append((seed, drawn.name))
        if drawn.is_provable and not names_the_truth(drawn, findings):
            missing.append((seed, drawn.name))
        provable += drawn.is_provable
    assert provable > len(seeds) / 10
    return blaming, missing


@pytest.mark.parametrize(("draw", "count"), [(draw_log, 200), (draw_dumps, 45)])
def test_no_draw_blames_an_innocent_rank_and_each_names_what_it_can(tmp_path, draw, count):
    assert misjudged(draw, range(count), tmp_path) == ([], [])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(
            (f"nccl-{each}", "missing")
            for each in ("absent", "absent_last", "subgroup", "pipeline")
        ),
        ("nccl-raised", "failed"),
        ("nccl-killed", "dead"),
        ("nccl2-killed", "dead"),
        ("nccl-timed_gpu", "stalled"),
        ("nccl-behind", "stalled"),
        ("nccl-skipped", "mismatch"),
        ("nccl-size", "mismatch"),
    ],
)
def test_a_whole_log_puts_the_true_rank_at_fault_and_so_do_its_dumps(name, kind):
    for path in (FOLDER / name / "job.log", FOLDER / name):
        assert [(each.kind, set(each.ranks)) for each in findings_in(path)] == [
            (kind, guilty_in(name))
        ]


@pytest.mark.parametrize("name", ["nccl-link", "nccl-gpu"])
def test_where_all_ranks_wait_alike_none_is_named(name):
    for path in (FOLDER / name / "job.log", FOLDER / name):
        [finding] = findings_in(path)
        assert (finding.kind, finding.ranks, finding.suspects) == ("stalled", (), ())
        assert (finding.op, finding.seq, finding.waiting) == ("all_reduce", 7, (0, 1, 2, 3))


@pytest.mark.parametrize("fault", ["absent", "subgroup", "skipped"])
def test_nccl2s_log_puts_no_rank_at_fault_and_its_dumps_have_the_proof(fault):
    """Its first rank to time out aborts at once, and the launcher ends the others unheard."""
    [from_log] = findings_in(FOLDER / f"nccl2-{fault}/job.log")
    assert not from_log.ranks and "The launcher ended ranks" in from_log.message
    assert findings_in(FOLDER / f"nccl2-{fault}")[0].ranks == (CULPRITS[fault],)


def test_a_log_has_the_line_of_the_op_and_of_the_exception():
    [absent] = findings_in(FOLDER / "nccl-absent/job.log")
    [raised] = findings_in(FOLDER / "nccl-raised/job.log")
    assert all(
        each.site.startswith("/job/tests/support/failing_jobs.py:") for each in (absent, raised)
    )
    assert "raised ValueError: the batch has no labels" in raised.message
