"""The samples that the C++ writer is given are those that the Python reader finds."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commlens.readers.records.file import open_record, read_record
from commlens.record.image import without_events
from commlens.record.samples import samples_of

MS = 10**6
SMALL = 2**18
stacks = st.lists(st.integers(1, 6), min_size=1, max_size=12)


def written(writers, write, **options):
    with tempfile.TemporaryDirectory() as directory:
        with writers.open(Path(directory), **options) as writer:
            write(writer)
        return read_record(open_record(writer.path))


def runs_of(samples, thread=0):
    """Each one's start in milliseconds, and its lines."""
    runs = samples.threads[thread]
    lines = [samples.stack(cell) for cell in runs.stack.tolist()]
    lines = [[frame.line for frame in stack.frames[::-1]] if stack else [] for stack in lines]
    return list(zip((runs.start_ns // MS).tolist(), lines, strict=True))


def changes(looks):
    """Takes each look's last time, its own, and its lines."""
    firsts = (next(run) for _, run in itertools.groupby(looks, lambda look: look[2]))
    return [((last_ms + now_ms) // 2, lines) for last_ms, now_ms, lines in firsts]


@given(st.lists(st.tuples(st.sampled_from([6, 10, 600]), stacks), min_size=1, max_size=60))
def test_a_run_begins_halfway_between_two_looks(writers, gaps_and_stacks):
    gaps_ms, lines = zip(*gaps_and_stacks, strict=True)
    times_ms = list(itertools.accumulate(gaps_ms, initial=1000))
    looks = list(zip(times_ms, times_ms[1:], lines, strict=False))

    def write(writer):
        for last_ms, now_ms, own in looks:
            writer.sample(own, last_ms * MS, now_ms * MS)
            writer.sample(own[::-1], last_ms * MS, now_ms * MS, thread=2)
            writer.run()

    image = written(writers, write).image
    for samples in map(samples_of, (image, without_events(image))):
        assert [thread.name for thread in samples.threads] == ["thread 1", "thread 2"]
        assert runs_of(samples) == changes(looks)
        assert samples.until_ns == times_ms[-1] * MS


@settings(max_examples=10)
@given(st.randoms(use_true_random=True), st.sampled_from([3, 1000]))
def test_samples_take_an_eighth_and_the_newest_stay(writers, random, functions):
    looks = [
        (10 * n, 10 * n + 10, random.choices(range(1, functions + 1), k=random.randint(1, 8)))
        for n in range(8000)
    ]

    def write(writer):
        writer.flood(1, 2)
        for last_ms, now_ms, lines in looks:
            writer.sample(lines, last_ms * MS, now_ms * MS)

    record = written(writers, write, limit_bytes=SMALL)
    assert (len(record), record.dropped) == (2, 0)
    assert len(without_events(record.image)) <= 4096 + SMALL / 8 + 1000
    runs = runs_of(samples_of(record.image))
    assert 14 <= len(runs) < len(looks) / 2 and runs == changes(looks)[-len(runs) :]


def test_events_that_wrap_leave_the_samples_whole(writers):
    def write(writer):
        for index in range(20):
            writer.sample([1, index], 10 * index * MS, 10 * (index + 1) * MS)
            writer.flood(1000 * index, 1000)

    record = written(writers, write, limit_bytes=SMALL)
    assert record.dropped and not record.damaged
    assert runs_of(samples_of(record.image)) == [(10 * n + 5, [1, n]) for n in range(20)]


def test_a_stack_that_does_not_change_takes_no_more_room(writers):
    def write(writer, looks):
        for index in range(looks):
            writer.sample([1, 2], 10 * index * MS, 10 * (index + 1) * MS, 1, 2 * MS, 6 * MS)

    short, long = (written(writers, lambda w, n=n: write(w, n)).image for n in (2, 20_000))
    assert len(without_events(short)) == len(without_events(long))
    [thread] = samples_of(long).threads
    assert (*thread.cpu_share, *thread.wait_share) == pytest.approx((0.2, 0.6))


@given(st.randoms())
def test_damage_loses_stacks_and_raises_nothing(writers, random):
    def write(writer):
        for index in range(40):
            writer.sample([1, index % 5, index % 3], 10 * index * MS, 10 * (index + 1) * MS)

    image = without_events(written(writers, write).image)
    for _ in range(20):
        image[random.randrange(4096, len(image))] = random.randrange(256)
    samples = samples_of(without_events(image))
    for index, thread in enumerate(samples.threads):
        assert (np.diff(thread.start_ns) >= 0).all()
        assert all(len(lines) <= 256 for _, lines in runs_of(samples, index))
