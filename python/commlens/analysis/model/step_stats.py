"""How each rank fared in each step, which is what stragglers are told by."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlens.analysis.arrays import Groups, Runs
from commlens.analysis.model.blame import hidden_in_bubble, trace_blame
from commlens.analysis.timeline.building import Timeline

# A long run has millions.
CELL = np.dtype(
    [
        ("step", np.int64),  # 0 in a run without steps
        ("slot", np.int32),
        ("call", np.int32),  # of the line that has the most blame
        ("blocked_s", np.float32),
        ("exposed_s", np.float32),  # blocked while waiting
        ("blame_s", np.float32),
        ("hidden_s", np.float32),
        ("estimated_s", np.float32),  # what its waiters are estimated to have lost, less the rest
        ("matched", np.bool_),
    ]
)


@dataclass(frozen=True)
class RankStepStats:
    """A step that is in two windows has two rows for a rank."""

    rows: NDArray[Any]
    broken_step: int | None  # the last in which a record begins late, or resumes after a gap
    # For a run without steps: the time that is covered, and whether earlier windows are void.
    began_s: float = np.inf
    ended_s: float = -np.inf
    restarts: bool = False


def step_stats_of(timeline: Timeline, *, has_steps: bool) -> RankStepStats:
    events, times, blocking, own = timeline.events, timeline.times, timeline.blocking, timeline.own
    opens = np.diff(events.slot, prepend=-1) != 0
    resumes = own & np.where(opens, events.number != 0, np.diff(events.number, prepend=0) != 1)
    step, counted = timeline.step, own
    if not has_steps:
        # Ranks come to a group's first op as they happen to start.
        resumes |= own & (events.number == 0)
        counted = own & (times.begin >= np.fmax.reduce(times.end[resumes], initial=-np.inf))
        step = np.zeros(len(events), np.int64)

    cells = Runs.of(~counted, events.slot, step)
    firsts = cells.firsts[counted[cells.firsts]]
    rows = np.zeros(len(firsts), CELL)
    rows["step"], rows["slot"], rows["call"] = (
        step[firsts],
        events.slot[firsts],
        events.call[firsts],
    )
    blame_s = trace_blame(timeline)
    waiters = np.flatnonzero(blocking.exposed_s > 0)
    signed_s = blocking.exposed_s[waiters] * (2 * blocking.estimated[waiters] - 1)
    for name, values in {
        "blocked_s": cells.sum(blocking.blocked_s),
        "exposed_s": cells.sum(np.fmax(blocking.exposed_s, 0)),
        "blame_s": cells.sum(blame_s),
        "hidden_s": cells.max(hidden_in_bubble(timeline)),
        "estimated_s": Groups(cells.ids[timeline.phases.late[waiters]], cells.count).sum(signed_s),
        "matched": cells.sum(~timeline.matches.matched) < cells.sizes,
    }.items():
        rows[name] = values[: len(rows)]

    blamed = np.flatnonzero(counted & (blame_s > 0))
    lines = Groups.of(cells.ids[blamed], events.calls.line[events.call[blamed]])
    examples = blamed[lines.firsts]
    worst = examples[Groups.of(cells.ids[examples]).argmax(lines.sum(blame_s[blamed]))]
    rows["call"][cells.ids[worst]] = events.call[worst]

    if has_steps:
        return RankStepStats(rows, int(step[resumes].max()) if resumes.any() else None)
    began_s = float(times.begin[counted].min(initial=np.inf))
    ended_s = float(np.fmax.reduce(times.end[counted], initial=-np.inf))
    return RankStepStats(rows, None, began_s, ended_s, bool(resumes.any()))


def join_step_stats(parts: Sequence[RankStepStats]) -> RankStepStats:
    parts = parts[max((index for index, part in enumerate(parts) if part.restarts), default=0) :]
    return RankStepStats(
        rows=np.concatenate([part.rows for part in parts]),
        broken_step=max((p.broken_step for p in parts if p.broken_step is not None), default=None),
        began_s=min(part.began_s for part in parts),
        ended_s=max(part.ended_s for part in parts),
    )
