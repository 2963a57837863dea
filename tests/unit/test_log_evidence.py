"""What a log does and doesn't prove: of broadcasts, subgroups, pipelines, crashes and restarts."""

import re

import pytest

import commlens
from support import cli
from support.drawn_logs import FOLDER
from support.logs import signalled_line, timeout_lines


def lines_of(ranks, **options):
    return [line for rank in ranks for line in timeout_lines(rank, **options)]


def findings_of(directory, lines):
    (path := directory / "job.log").write_text("\n".join(lines) + "\n")
    return commlens.load(path).check().findings


def verdict(findings):
    return [(each.kind, each.ranks, each.suspects, each.waiting) for each in findings]


def in_subgroup(rank, group_rank, name="5"):
    return [
        line.replace("0(default_pg)", f"{name}(mesh_tp)").replace(
            f"Rank {rank}]", f"Rank {group_rank}]"
        )
        for line in timeout_lines(rank, seq=12)
    ]


def summary(rank, status, time="13:40:00", prefix=""):
    entry = f"[0]:\n  time      : 2026-01-04_{time}\n  host      : node1\n"
    entry += f"  rank      : {rank} (local_rank: 0)\n  exitcode  : {status} (pid: 77)"
    return [prefix + line for line in entry.splitlines()]


@pytest.mark.parametrize(
    ("name", "expected", "words"),
    [
        (
            "broadcast_cut_between_hosts",
            ("stalled", (), (3, 4), (4, 5, 6, 7)),
            "from rank 3 to rank 4, between node0 and node1",
        ),
        ("root_ran_ahead", ("stalled", (), (), (0, 1, 2, 3)), "broadcast #410"),
        ("lone_waiter", ("missing", (), (), (0,)), "waiting for another rank"),
        (
            "only_dump_signals",
            ("missing", (), (), (3,)),
            "ranks 0, 2 had no op of the default group pending",
        ),
        ("subgroup_repeated", ("missing", (), (), (7,)), "on mesh_tp, waiting for another member"),
        ("pipeline_counts", ("stalled", (), (), (0, 1, 2, 3)), "counts its own sends and recvs"),
        ("nccl2_timeout", ("missing", (), (1,), (0, 2, 3)), "may be the one that never came"),
    ],
)
def test_logs_that_invite_a_wrong_answer(name, expected, words):
    findings = commlens.load(cli.shared_data(f"logs/{name}.log")).check().findings
    assert verdict(findings) == [expected] and words in findings[0].message


def test_sockets_between_hosts_are_no_hang():
    text = cli.commlens_cli("check", cli.shared_data("logs/sockets_between_hosts.log")).stdout
    assert text.startswith("The log shows no timeout") and "found no InfiniBand device" in text


def test_a_timeout_that_is_known_only_from_other_ranks_dump_signals(tmp_path):
    findings = findings_of(tmp_path, [signalled_line(rank, 9, 9, signaller=3) for rank in (0, 1)])
    assert verdict(findings) == [("missing", (), (), (3,))]
    assert "ranks 0-1 had no op of the default group pending" in findings[0].message


def test_a_root_that_ran_ahead_is_no_mismatch(tmp_path):
    lines = lines_of([0], op="ALLREDUCE", seq=975) + lines_of([1, 2, 3], op="BROADCAST", seq=410)
    [finding] = findings_of(tmp_path, lines)
    assert (finding.kind, finding.ranks, finding.seq) == ("stalled", (), 410)


@pytest.mark.parametrize("op", ["COALESCED", "SEND", "RECV"])
def test_the_numbers_of_messages_are_not_compared(tmp_path, op):
    lines = lines_of([0], op=op, seq=30) + lines_of([1, 2], op="RECV", seq=59, elements=7)
    assert verdict(findings_of(tmp_path, lines)) == [("stalled", (), (), (0, 1, 2))]


def test_a_mismatch_among_few_of_a_jobs_ranks_puts_neither_side_at_fault(tmp_path):
    lines = lines_of([0, 1]) + lines_of([7], op="BROADCAST")
    assert verdict(findings_of(tmp_path, lines)) == [("mismatch", (), (0, 1, 7), (0, 1, 7))]


def test_ops_of_two_groups_with_one_number_are_no_mismatch(tmp_path):
    lines = in_subgroup(0, 0) + lines_of([2, 3], op="BROADCAST", seq=12)
    assert verdict(findings_of(tmp_path, lines)) == [("missing", (), (1,), (0, 2, 3))]


def test_a_rank_within_a_subgroup_is_not_taken_for_a_global_one(tmp_path):
    assert verdict(findings_of(tmp_path, in_subgroup(7, 1))) == [("missing", (), (), (7,))]


def test_late_ranks_that_may_wait_for_each_other_are_only_suspects(tmp_path):
    lines = [*lines_of([0, 1]), signalled_line(2, 811, 811), signalled_line(3, 811, 811)]
    assert verdict(findings_of(tmp_path, lines)) == [("missing", (), (2, 3), (0, 1))]
    assert findings_of(tmp_path, lines + in_subgroup(2, 0))[0].ranks == (3,)


def test_lines_that_ray_folded_prove_nothing_of_the_rest(tmp_path):
    lines = [*lines_of([0, 1]), signalled_line(2, 811, 811) + " [repeated 5x across cluster]"]
    assert verdict(findings_of(tmp_path, lines)) == [("missing", (), (2,), (0, 1))]


@pytest.mark.parametrize("prefix", ["", "1: ", "2026-01-04T23:59:00.1Z stderr F "])
def test_a_crash_is_a_cause_only_if_it_came_before_the_timeouts(tmp_path, prefix):
    timeouts = lines_of([0, 1])  # at 13:58:48
    [finding] = findings_of(tmp_path, timeouts + summary(2, -11, prefix=prefix))
    assert (finding.kind, finding.ranks, finding.hosts) == ("dead", (2,), ("node1",))
    later = summary(2, -11, "13:59:50", prefix)
    assert verdict(findings_of(tmp_path, later + timeouts)) == [("missing", (), (2,), (0, 1))]


@pytest.mark.parametrize(
    ("line", "ranks", "words"),
    [
        ("srun: error: node3: task 3: Out Of Memory", (), "task 3 on node3 was ended by SIGKILL"),
        (
            "mpirun noticed that process rank 5 with PID 0 on node n1 exited on signal 9 (Killed)",
            (5,),
            "SIGKILL",
        ),
        (
            "ProcessExitedException: process 1 terminated with signal SIGBUS",
            (),
            "process 1 was ended by SIGBUS",
        ),
        (
            "E0104 13:40:00.1 7 api.py:874] failed (exitcode: -9) local_rank: 2 (pid: 9) of",
            (),
            "rank 2 (pid 9)",
        ),
        (
            "E0104 13:40:00.1 7 api.py:874] failed (exitcode: 3) local_rank: 2 (pid: 9) of",
            (),
            "status 3",
        ),
        (
            "[rank3]:[E104 13:40:00.1 x:1] [PG 0 Rank 3] with exception: CUDA error: ECC",
            (3,),
            "ECC",
        ),
        ("[rank2]: DistBackendError: NCCL error in: x.cpp:7, invalid usage", (), "invalid usage"),
        ("[rank2]: AssertionError", (2,), "raised AssertionError"),
        (
            "[rank0]: RuntimeError: [Rank 0]: Ranks 1, 4 failed to pass monitoredBarrier in 5 ms",
            (1, 4),
            "barrier",
        ),
        (
            "[rank0]: RuntimeError: [pair.cc:534] Connection closed by peer [10.0.0.2]:4",
            (),
            "lost the connection",
        ),
        (
            "[rank1]: DistError: [1] is setting up NCCL communicator: wait timeout after 6000ms",
            (),
            "set-up",
        ),
    ],
)
def test_a_process_is_a_rank_only_where_the_line_has_its_global_one(tmp_path, line, ranks, words):
    [finding] = findings_of(tmp_path, [line])
    assert finding.ranks == ranks and words in finding.message


def test_a_segfault_or_an_exit_is_a_cause_only_in_a_log_that_would_show_an_earlier_timeout(
    tmp_path,
):
    assert verdict(findings_of(tmp_path, summary(2, -11))) == [("dead", (), (2,), ())]
    banner = "W0104 13:00:00.1 7 run.py:774] Setting OMP_NUM_THREADS environment variable"
    assert verdict(findings_of(tmp_path, [banner, *summary(2, -11)])) == [("dead", (2,), (), ())]
    assert verdict(findings_of(tmp_path, [banner, *summary(2, 3)])) == [("failed", (2,), (), ())]
    assert verdict(findings_of(tmp_path, [banner, *summary(2, 1)])) == [("failed", (), (2,), ())]


def test_ranks_that_lost_a_peer_did_not_time_out_and_are_not_at_fault(tmp_path):
    head, counts = "[rank0]:[E104 13:39:59.1 x:1] [PG 0 Rank 0]", "last enqueued NCCL work: 8"
    lines = [
        f"{head} Exception detected by watchdog at work: 8, {counts}, last completed NCCL work: 7.",
        f"{head} watchdog thread terminated with exception: NCCL error: remote process exited",
        "[rank0]: AttributeError: 'NoneType' object has no attribute 'close'",
    ]
    [finding] = findings_of(tmp_path, lines)
    assert not finding.ranks and "lost the connection" in finding.message
    assert verdict(findings_of(tmp_path, lines + summary(1, -9))) == [("dead", (1,), (), (0,))]


def test_a_timeout_that_the_launcher_quotes_is_no_second_run(tmp_path):
    error = "RuntimeError: [x.cc:1] Timed out waiting 100ms for recv operation to complete"
    lines = [f"0: [rank{rank}]: {error}" for rank in (0, 2)] + summary(0, 1, prefix="0: ")
    findings = findings_of(tmp_path, [*lines, f"0:   {error}"])
    assert verdict(findings) == [("missing", (), (1,), (0, 2))]


def test_of_two_ranks_the_one_that_is_stuck_may_only_be_cut_off(tmp_path):
    [finding] = findings_of(tmp_path, lines_of([0], seq=2) + lines_of([1], seq=1))
    assert (finding.field, finding.ranks, finding.suspects) == ("network", (), (1,))


def test_an_exception_after_the_timeouts_may_be_their_effect(tmp_path):
    findings = findings_of(tmp_path, [*lines_of([0, 1]), "[rank2]: ValueError: the loss is NaN"])
    assert [(each.ranks, each.suspects) for each in findings] == [((), (2,))] * 2


def recorded_at(name, month, day, hour):
    """A recorded log, as if it had been written in that hour. No run took place across two."""
    text = (FOLDER / name / "job.log").read_text()
    text = re.sub(r"\b([EWI])\d{3,4} \d\d:", rf"\g<1>{month:02}{day:02} {hour:02}:", text)
    return re.sub(r"-\d\d-\d\d_\d\d:", f"-{month:02}-{day:02}_{hour:02}:", text)


@pytest.mark.parametrize("hours", [((3, 4, 10), (3, 4, 12)), ((12, 31, 23), (1, 1, 1))])
@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ("nccl-size", ("mismatch", (0,), (), (1, 2, 3))),
        ("nccl-raised", ("failed", (1,), (), ())),
        ("nccl-killed", ("dead", (0,), (), ())),
    ],
)
@pytest.mark.parametrize("earlier", ["nccl-absent", "nccl-raised", "nccl-killed"])
def test_of_several_runs_only_the_last_counts(tmp_path, earlier, last, expected, hours):
    text = recorded_at(earlier, *hours[0]) + recorded_at(last, *hours[1])
    (path := tmp_path / "job.log").write_text(text)
    result = commlens.load(path).check()
    assert verdict(result.findings) == [expected]
    assert "several runs" in result.warnings[0]


def test_a_timeout_that_only_terminate_tells_of_is_no_second_run(tmp_path):
    lines = (FOLDER / "nccl-size/job.log").read_text().splitlines()
    lines = [line for line in lines if not line.startswith("[rank0]") or "entire process" in line]
    assert verdict(findings_of(tmp_path, lines)) == [("mismatch", (0,), (), (1, 2, 3))]


@pytest.mark.parametrize("failing", [(1, 1), (1, 2, 1), (2, 1, 2, 1, 2, 1, 2, 1)])
def test_a_run_that_fails_in_the_words_of_an_earlier_one_is_still_the_last(tmp_path, failing):
    lines = []
    for minute, rank in enumerate(failing):
        time = f"13:{minute:02}:00"
        lines.append(f"[rank{rank}]: ValueError: no labels")
        lines += summary(3 - rank, -15, time) + summary(rank, 1, time)
    (path := tmp_path / "job.log").write_text("\n".join(lines) + "\n")
    result = commlens.load(path).check()
    assert verdict(result.findings) == [("failed", (1,), (), ())]
    assert "several runs" in result.warnings[0]


def test_ranks_whose_containers_gave_them_one_pid_each_have_their_exit(tmp_path):
    findings = findings_of(tmp_path, [*summary(1, -9), *summary(9, -9)])
    assert {rank for each in findings for rank in each.ranks} == {1, 9}


@pytest.mark.parametrize("local_rank", [0, 1])
def test_two_hosts_whose_launchers_have_one_pid_are_no_restart(tmp_path, local_rank):
    lines = []
    for rank, time, pid in (1, "13:40:00", 77), (9, "13:40:30", 78):
        failed = f"failed (exitcode: -9) local_rank: {local_rank} (pid: {pid}) of binary: python"
        lines.append(f"E0104 {time}.048000 7 torch/api.py:1002] {failed}")
        lines += [line.replace("77", str(pid)) for line in summary(rank, -9, time)]
    assert {rank for each in findings_of(tmp_path, lines) for rank in each.ranks} == {1, 9}


def ends_attempt(time, launcher, first_pid, killed=None, workers=4):
    """What torchrun says as it ends its workers. `killed` is the local rank that failed."""
    head = f"0104 {time}.048000 {launcher} torch/api.py:1002]"
    for local_rank in set(range(workers)) - {killed}:
        yield f"W{head} Sending process {first_pid + local_rank} closing signal SIGTERM"
    if killed is not None:
        worker = f"local_rank: {killed} (pid: {first_pid + killed})"
        yield f"E{head} failed (exitcode: -9) {worker} of binary: python"


def pids_in(findings):
    return [int(pid) for each in findings for pid in re.findall(r"pid (\d+)", each.message)]


@pytest.mark.parametrize("last", range(4))
@pytest.mark.parametrize("first", range(4))
def test_a_host_that_only_followed_a_restart_can_fail_in_the_next_attempt(tmp_path, first, last):
    lines = [
        *ends_attempt("13:00:00", 7, 100, killed=first),
        *ends_attempt("13:00:05", 9, 500),
        *ends_attempt("14:00:00", 9, 900, killed=last),
        *ends_attempt("14:00:05", 7, 400),
    ]
    assert pids_in(findings_of(tmp_path, lines)) == [900 + last]


def test_a_healthy_attempt_that_was_cancelled_hides_no_failure(tmp_path):
    lines = [*ends_attempt("13:00:00", 7, 100, killed=1), *ends_attempt("14:00:00", 7, 400)]
    assert pids_in(findings_of(tmp_path, lines)) == [101]


@pytest.mark.parametrize(("launcher", "first_pid"), [(9, 500), (7, 100), (7, 102)])
def test_two_hosts_that_fail_in_one_attempt_are_no_restart(tmp_path, launcher, first_pid):
    lines = [
        *ends_attempt("13:00:00", 7, 100, killed=1),
        *ends_attempt("13:00:20", launcher, first_pid, killed=3),
    ]
    assert pids_in(findings_of(tmp_path, lines)) == [101, first_pid + 3]


def test_a_worker_that_takes_long_to_close_is_of_the_attempt_that_failed(tmp_path):
    *closing, _ = ends_attempt("13:00:00", 7, 100, killed=3)
    *_, failed = ends_attempt("13:00:30", 7, 100, killed=3)
    findings = findings_of(tmp_path, ["[rank3]: ValueError: no labels", *closing, failed])
    assert verdict(findings)[0] == ("failed", (3,), (), ())
