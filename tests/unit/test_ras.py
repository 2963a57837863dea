"""`check` on the output of NCCL's RAS client, as text and as JSON."""

import json
import random

import pytest

import commlens
from support import cli
from support.garbling import garbled
from support.logs import timeout_lines
from support.ras import ras_json, ras_text

FORMS = {
    "json": ras_json,
    "text": ras_text,
    "text of 2.24": lambda *args, **options: ras_text(*args, **options, version=24),
}
in_each_form = pytest.mark.parametrize("write", FORMS.values(), ids=FORMS)


def world(behind=(), count=500, short=499):
    return {rank: short if rank in behind else count for rank in range(8)}


def check(directory, text):
    (directory / "status").write_text(text)
    return commlens.load(directory).check()


def blamed(result):
    return [(each.kind, each.ranks, each.suspects) for each in result.findings]


def test_real_output_of_a_rank_that_does_not_answer_and_its_healthy_twin():
    [finding] = commlens.load(cli.shared_data("ras/degraded.txt")).check().findings
    assert (finding.kind, finding.ranks, finding.hosts) == ("dead", (6,), ("192.0.2.77",))
    healthy = commlens.load(cli.shared_data("ras/healthy.txt")).check()
    assert (healthy.findings, healthy.world_size) == ((), 8)


@in_each_form
def test_no_difference_is_an_all_clear_that_says_what_it_covers(tmp_path, write):
    result = check(tmp_path, write([world()]))
    assert not result.findings and "only the collectives that were launched" in result.all_clear


@in_each_form
@pytest.mark.parametrize(("behind", "short"), [((5,), 499), ((1, 6), 17), ((3,), 0)])
def test_the_ranks_that_are_behind_are_named(tmp_path, write, behind, short):
    result = check(tmp_path, write([world(behind, short=short)]))
    assert blamed(result) == [("missing", behind, ())]
    assert f"had launched {short} " in result.findings[0].message and result.findings[0].suspected


@in_each_form
def test_if_most_are_behind_they_are_only_suspects(tmp_path, write):
    assert blamed(check(tmp_path, write([world(range(7))]))) == [("missing", (), tuple(range(7)))]


def test_text_that_names_no_rank_says_how_to_get_the_names(tmp_path):
    [finding] = check(tmp_path, ras_text([world(range(4))])).findings
    assert not finding.ranks and finding.message.startswith("4 ranks") and "json" in finding.fix


@in_each_form
def test_a_rank_that_waits_in_another_communicator_is_not_at_fault(tmp_path, write):
    result = check(tmp_path, write([world(behind=(6, 7)), {6: 90, 7: 89}, {4: 90, 5: 90}]))
    assert blamed(result) == [("missing", (7,), ())]


def test_colours_and_prefixes_change_nothing(tmp_path):
    lines = ras_text([world(behind=(6, 7)), {6: 90, 7: 89}]).splitlines()
    text = "".join(f"node0: \x1b[1m{line}\x1b[0m\r\n" for line in lines)
    assert blamed(check(tmp_path, text)) == [("missing", (7,), ())]


def test_a_rank_within_a_subgroup_is_not_taken_for_a_global_one(tmp_path):
    [finding] = check(tmp_path, ras_text([world(), {6: 90, 7: 89}])).findings
    assert not finding.ranks and finding.message.startswith("Process 7007 on 192.0.2.2 had")


@in_each_form
def test_a_second_query_tells_a_stuck_job_from_a_moving_one(tmp_path, write):
    first = write([world([2])])
    assert not check(tmp_path, first + write([world([2], 800, 799)])).findings
    [finding] = check(tmp_path, first + "OK\n" + write([world([2], 502, 499)])).findings
    assert finding.ranks == (2,) and "Two queries show the same" in finding.message


@in_each_form
def test_a_dead_rank_is_named_by_its_global_rank(tmp_path, write):
    result = check(tmp_path, write([{4: 9, 5: 9}, world()], dead=[5]))
    assert blamed(result) == [("dead", (5,), ())] and not result.findings[0].suspected


def test_a_rank_that_does_not_answer_is_named_with_its_host(tmp_path):
    [finding] = check(tmp_path, ras_text([world()], dead=[6], given_up=False)).findings
    assert (finding.kind, finding.ranks, finding.hosts) == ("dead", (6,), ("192.0.2.2",))


def test_ranks_that_launched_different_kinds_of_op_are_a_mismatch(tmp_path):
    counts = world() | {3: {"AllReduce": 499, "Broadcast": 1}}
    assert blamed(check(tmp_path, ras_json([counts]))) == [("mismatch", (), (3,))]


def test_only_an_error_of_its_own_puts_a_rank_at_fault(tmp_path):
    result = check(tmp_path, ras_json([world()], errors={1: 1, 2: 6}))
    assert blamed(result) == [("failed", (1,), ()), ("failed", (), (2,))]


def test_it_is_read_along_with_a_log(tmp_path):
    (tmp_path / "job.log").write_text("\n".join(timeout_lines(0)))
    first, second = check(tmp_path, ras_json([world([5])])).findings
    assert (first.ranks, second.waiting) == ((5,), (0,))


@in_each_form
def test_truncated_output_is_no_all_clear(tmp_path, write):
    text = write([world([5])])
    with pytest.raises(commlens.InputError, match=r"RAS output .*truncated"):
        check(tmp_path, text[: len(text) // 2])


@in_each_form
def test_garbled_output_gives_a_result_or_a_message(tmp_path, write):
    text = write([world(behind=(6, 7)), {6: 90, 7: 89}]) + write([world([1])], dead=[5])
    for data in garbled(text.encode(), random.Random(0), 40):
        (path := tmp_path / "status").write_bytes(data)
        try:
            result = commlens.load(path).check()
        except commlens.InputError:
            continue
        assert json.dumps(result.to_dict(), allow_nan=False) and (
            result.findings or result.all_clear
        )
