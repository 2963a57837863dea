"""Runs and restarts that share a directory."""

import itertools
import shutil
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import commlens

SECOND = 10**9


@pytest.fixture
def record(writers, tmp_path):
    """A rank that starts now, runs one `op` and exits."""

    def write(rank, op, world_size=2, **identity):
        identity.setdefault("started_unix_ns", 0)
        with writers.open(tmp_path, rank=rank, world_size=world_size, **identity) as writer:
            writer.run(op, seq=1)
        return writer.path

    return write


def ops(path, **options):
    return commlens.load(path, **options).events.select("rank", "op").rows()


def test_the_newest_is_taken_and_the_message_says_how_to_choose(record, tmp_path):
    for op in ("first", "second"):
        record(1, op)
        record(0, op)
    assert ops(tmp_path) == [(0, "second"), (1, "second")]
    assert ops(tmp_path, attempt=1) == [(0, "first"), (1, "first")]
    [warning] = commlens.load(tmp_path).warnings
    assert warning.startswith("This is attempt 2 of 2. Choose another with --attempt N")
    with pytest.raises(commlens.InputError, match="there is no attempt 3, only 1 at 2"):
        commlens.load(tmp_path, attempt=3)


@pytest.mark.parametrize(
    "difference",
    [
        lambda: {"rendezvous": "port 1"},
        lambda: {"world_size": 3},
        lambda: {"restart": 1},
        lambda: {"started_unix_ns": time.time_ns()},
        lambda: {"started_unix_ns": time.time_ns() + 90 * SECOND, "host": "other"},
    ],
    ids=["port", "size", "restart", "started after", "started long after elsewhere"],
)
def test_a_rank_that_left_no_file_is_not_replaced_by_another_attempts(record, tmp_path, difference):
    record(0, "first")
    record(1, "second", **difference())
    assert (ops(tmp_path, attempt=1), ops(tmp_path)) == ([(0, "first")], [(1, "second")])


def test_hosts_may_differ_in_their_clocks_and_restart_counts(record, tmp_path):
    record(0, "only")
    record(1, "only", host="other", restart=2, started_unix_ns=time.time_ns() + 20 * SECOND)
    assert ops(tmp_path) == [(0, "only"), (1, "only")]


def test_a_quick_restart_on_a_new_host_does_not_fill_the_gap_of_a_lost_one(writers, tmp_path):
    began_ns = time.time_ns() - 1000 * SECOND
    for rank, host, op, start_s, end_s in [
        (0, "a", "first", 0, 100),
        (1, "new", "second", 108, 200),
        (0, "a", "second", 110, 200),
    ]:
        times = dict.fromkeys(["started_unix_ns", "created_unix_ns"], began_ns + start_s * SECOND)
        times["created_ns"] = start_s * SECOND
        writer = writers.open(tmp_path, rank=rank, world_size=2, host=host, **times)
        writer.run(op, seq=1)
        writer.leave(end_s * SECOND, 0, began_ns)
    assert (ops(tmp_path, attempt=1), ops(tmp_path)) == (
        [(0, "first")],
        [(0, "second"), (1, "second")],
    )


def test_a_copy_is_not_another_attempt(record, tmp_path):
    shutil.copy(record(0, "only", world_size=1), tmp_path / "backup.commlens")
    assert (ops(tmp_path), commlens.load(tmp_path).warnings) == ([(0, "only")], ())


def test_two_like_jobs_at_once_are_called_ambiguous(writers, tmp_path):
    jobs = [writers.open(tmp_path, rank=rank, world_size=2) for rank in (0, 0, 1, 1)]
    for writer in jobs:
        writer.close()
    assert "may be mixed up" in commlens.load(tmp_path).warnings[-1]


@pytest.mark.parametrize("told_by", ["run_ids", "job_id", "address"])
@pytest.mark.parametrize("hosts", ["aaaa", "abba", "abcd"])
def test_two_like_jobs_at_once_are_told_apart(writers, tmp_path, told_by, hosts):
    order = [(0, "a"), (0, "b"), (1, "b"), (1, "a")]
    opened = []
    for (rank, job), host in zip(order, hosts, strict=True):
        place = {"host": host, "boot_id": host, told_by: job}
        opened.append(writers.open(tmp_path, rank=rank, world_size=2, **place))
        opened[-1].run(job, seq=1)
    for writer in opened:
        writer.close()
    assert [ops(tmp_path, attempt=n) for n in (1, 2)] == [[(0, job), (1, job)] for job in "ab"]
    assert len(commlens.load(tmp_path).warnings) == 1


def test_a_job_that_is_starting_is_no_part_of_one_that_another_command_runs(writers, tmp_path):
    running = [writers.open(tmp_path, rank=rank, world_size=2, run_ids="a") for rank in range(2)]
    starting = writers.open(tmp_path, rank=1, world_size=2, run_ids="b")
    for writer in (*running, starting):
        writer.close(None)
    assert "attempt 2 of 2" in commlens.load(tmp_path).warnings[0]


@given(
    st.lists(st.integers(-(10**6), 10**6), min_size=12, max_size=12), st.sampled_from(["aa", "ab"])
)
def test_the_wall_clocks_may_read_anything(writers, tmp_path_factory, errors_s, hosts):
    directory, errors_s = tmp_path_factory.mktemp("clocks"), iter(errors_s)
    for attempt, rank in itertools.product(range(3), range(2)):
        created_ns = (10 * attempt + 1000 * (hosts[rank] == "b")) * SECOND
        unix_ns = time.time_ns() + next(errors_s) * SECOND
        times = {"created_ns": created_ns, "created_unix_ns": unix_ns, "started_unix_ns": unix_ns}
        place = {"host": hosts[rank], "boot_id": hosts[rank], "job_id": "7"}
        writer = writers.open(directory, rank=rank, world_size=2, **times, **place)
        writer.run(str(attempt), seq=1)
        writer.leave(created_ns + 5 * SECOND, 0, time.time_ns() + next(errors_s) * SECOND)
    for attempt in range(3):
        assert ops(directory, attempt=attempt + 1) == [(0, str(attempt)), (1, str(attempt))]
