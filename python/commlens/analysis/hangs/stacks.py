"""Where ranks are now, or were last seen, by their samples."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from commlens.analysis.hangs.findings import Advice, RankStack
from commlens.analysis.hangs.job import Job
from commlens.analysis.hangs.outside_sentences import advise_on_wait, describe_wait
from commlens.analysis.hangs.outside_waits import FollowedWait, Stay, WaitFollower
from commlens.analysis.ops.calls import MAIN_THREAD
from commlens.record.layout import Sampling
from commlens.record.samples import Samples, ThreadRuns
from commlens.record.stacks import Stack, stack_of
from commlens.record.waiting import waits_for_a_ray_task
from commlens.tables.job import Tables
from commlens.tables.process import ProcessState
from commlens.tables.ranges import GPU_SYNC
from commlens.wording import ranks_text

_SETTLED_S = 1.0  # a thread that has stayed in a call for this long is said to be there
_MOSTLY = 0.9  # of the time, since a loop that polls is now and then at another line
_ADVISED_RANKS = 8  # each has its samples decoded, and a finding may be about thousands
_SYNCHRONIZE = re.compile(r"torch/(cuda|accelerator)/\w+\.py:\d+ synchronize$")
_NO_SAMPLES = {
    Sampling.OFF: "COMMLENS_SAMPLER turned it off",
    Sampling.FORBIDDEN: "the kernel doesn't let the process read its own memory there",
    Sampling.UNKNOWN_PYTHON: "commlens can't read the frames of that Python",
}


class _Located(NamedTuple):
    rank: int
    name: str
    aside: bool  # it is not the thread that launches the rank's ops
    stay: Stay
    wait: FollowedWait | None


def about_sampling(tables: Tables) -> Iterator[str]:
    """Yields warnings on the ranks whose stacks are lacking or incomplete."""
    for state, why in _NO_SAMPLES.items():
        if ranks := [each.rank for each in tables.processes if each.sampling is state]:
            yield f"The stack sampler was off on {ranks_text(ranks)}: {why}"
    if ranks := [each.rank for each in tables.processes if each.sampling is Sampling.WITHOUT_WAITS]:
        yield (
            f"The kernel of {ranks_text(ranks)} doesn't count waits for a CPU, so they pass "
            "for the code's own time"
        )


def find_stacks(job: Job, ranks: Iterable[int]) -> tuple[RankStack, ...] | None:
    """Ranks in the same place are put together, and threads that launch ops come first.

    It gives None if none of the ranks was sampled.
    """
    ranks = [rank for rank in ranks if rank in job.processes and job.processes[rank].is_sampled]
    if not ranks:
        return None
    alike: dict[tuple[bool, str, object], list[_Located]] = defaultdict(list)
    for rank in ranks:
        for each in _locate_threads(job, rank):
            place = tuple((frame.short_site, frame.function) for frame in each.stay.stack.frames)
            alike[each.aside, each.name, place].append(each)
    return tuple(
        RankStack(
            ranks=tuple(dict.fromkeys(each.rank for each in members)),
            thread=name,
            for_s=min(each.stay.for_s for each in members),
            frames=members[0].stay.stack.texts,
            outline=tuple(members[0].stay.stack.outline()),
            outside_waits=tuple(
                describe_wait(job, each.rank, each.wait) for each in members if each.wait
            ),
        )
        for (_, name, _), members in sorted(
            alike.items(), key=lambda each: (each[0][0], len(each[1]))
        )
    )


def advice_on_outside_wait(job: Job, ranks: Sequence[int]) -> Advice | None:
    """The cause and fix, if one of these ranks waits for a child, a file lock or a store.

    Only the threads that launch ops count, since a logger's may wait for a child all day.
    """
    for rank in ranks[:_ADVISED_RANKS]:
        if rank in job.processes and not job.processes[rank].was_stopped:
            for each in _locate_threads(job, rank):
                if each.wait and not each.aside:
                    return advise_on_wait(job, rank, each.wait)
    return None


def _locate_threads(job: Job, rank: int) -> Iterator[_Located]:
    if not (samples := job.samples(rank)):
        return
    row, exited = job.last_rows.get(rank), job.state(rank) is ProcessState.EXITED
    since_ns = (row.end_ns or row.launch_ns) if row else 0
    follower = WaitFollower(job.processes[rank], samples)
    for thread in samples.threads:
        if not (stay := _locate(samples, thread, since_ns, exited=exited)):
            continue
        aside = thread.name not in (MAIN_THREAD, row and row.thread)
        if row and thread.name != row.thread:
            aside |= waits_for_a_ray_task(stay.stack)
        if stay.stack.user_frames or not aside:  # libraries keep many threads that only wait
            yield _Located(rank, thread.name, aside, stay, follower.follow(thread, stay))


def frames_now(job: Job, rank: int) -> tuple[str, ...]:
    """The frames of the thread that launches a rank's ops, with the innermost first."""
    stacks = find_stacks(job, [rank])
    return stacks[0].frames if stacks else ()


def is_synchronizing(job: Job, rank: int) -> bool:
    """Whether a host is waiting for its GPU.

    A call such as `item()` has no frame of its own, and its wait is only recorded when it ends. So
    that is told from the earlier times that the main thread had the stack that it has now.
    """
    row, samples = job.last_rows.get(rank), job.samples(rank)
    if row is None or samples is None:
        return False
    if any(map(_SYNCHRONIZE.search, frames_now(job, rank)[:1])):
        return True
    # The kernel's id of the main thread is the pid. Another thread's waits say nothing of it.
    waits = job.ranges(row).filter(name=GPU_SYNC, thread=job.processes[rank].pid or 0)
    waits_ns = waits.select("start_ns", "end_ns").to_numpy()
    for thread in samples.threads if len(waits) else ():
        if thread.name == MAIN_THREAD:
            # A run's edges are only known to a period, so a wait counts for the run at its middle.
            same = np.flatnonzero(thread.stack == thread.stack[-1])
            runs = thread.start_ns.searchsorted(waits_ns.sum(axis=1) // 2, "right") - 1
            waited_ns = np.diff(waits_ns)[np.isin(runs, same)].sum()
            # Its present run may reach back through earlier steps, if it does little else.
            edges_ns = np.append(thread.start_ns, samples.until_ns).clip(max=row.launch_ns)
            return bool(2 * waited_ns > np.diff(edges_ns)[same].sum())
    return False


def _locate(samples: Samples, thread: ThreadRuns, since_ns: int, *, exited: bool) -> Stay | None:
    """The deepest call that a thread has long been in, since its rank's last op, and how long."""
    first = max(int(thread.start_ns.searchsorted(since_ns, "right")) - 1, 0)
    cells = thread.stack[first:]
    lengths_s = np.diff(thread.start_ns[first:], append=samples.until_ns).clip(0) / 1e9
    until_ns = samples.until_ns
    if exited:
        # Its last samples are of its teardown, so it is taken where it stood still before that.
        long = np.flatnonzero(lengths_s >= _SETTLED_S)
        if not len(long):
            return None
        cells, lengths_s = cells[: long[-1] + 1], lengths_s[: long[-1] + 1]
        until_ns = int(np.append(thread.start_ns, until_ns)[first + len(cells)])
    if samples.stack(int(cells[-1])) is None:
        return None

    distinct, which = np.unique(cells[::-1], return_inverse=True)
    lengths_s, elapsed_s = lengths_s[::-1], np.cumsum(lengths_s[::-1])
    stacks = [samples.stack(cell) for cell in distinct.tolist()]
    # The newest sample may be a glimpse of another line.
    lately = elapsed_s - lengths_s < _SETTLED_S / 4
    now = stacks[np.bincount(which[lately], lengths_s[lately]).argmax()] or stacks[which[0]]
    assert now is not None
    shared = np.array([_shared_calls(now, each) for each in stacks])[which]
    for depth in range(2 * len(now.frames), 0, -1):
        inside = shared >= depth
        left = np.cumsum(lengths_s * ~inside) > (1 - _MOSTLY) * np.maximum(elapsed_s, _SETTLED_S)
        for_s = float(elapsed_s[inside & ~np.maximum.accumulate(left)].max(initial=0))
        if for_s >= min(_SETTLED_S, elapsed_s[-1] / 2):
            return Stay(stack_of(now.frames[-((depth + 1) // 2) :]), for_s, until_ns)
    return Stay(now, float(lengths_s[0]), until_ns)


def _shared_calls(one: Stack, other: Stack | None) -> int:
    """Two for each outer frame that is the same, and one for the same function at another line."""
    count = 0
    for ours, theirs in zip(one.frames[::-1], other.frames[::-1] if other else (), strict=False):
        if ours != theirs:
            return count + ((ours.file, ours.function) == (theirs.file, theirs.function))
        count += 2
    return count
