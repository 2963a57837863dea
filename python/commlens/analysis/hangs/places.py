"""Turns the ops that a finding is about into the fields that show them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from commlens.analysis.hangs.findings import Place
from commlens.analysis.hangs.job import Job, Row


def about_op(job: Job, row: Row | None) -> dict[str, Any]:
    if row is None:
        return {}
    names = ("op", "group", "seq", "site", "user_site", "region")
    return {name: getattr(row, name) for name in names} | {"step": job.step_of(row)}


def last_places(job: Job, ranks: Sequence[int], *, finished: bool = False) -> tuple[Place, ...]:
    """With `finished`, it leaves out the ops that a host has launched ahead of its GPU."""
    newest = (job.last_rows[rank] for rank in ranks if rank in job.last_rows)
    return places_of(
        job, ((row, job.since_s(row)) for row in (job.last_finished(ranks) if finished else newest))
    )


def places_of(job: Job, events: Iterable[tuple[Row, float | None]]) -> tuple[Place, ...]:
    """Ranks at the same op and line are put together, also in different groups of one label."""
    alike: dict[object, list[tuple[Row, float | None]]] = defaultdict(list)
    for row, age_s in events:
        alike[row.op, row.group, row.seq, row.peer, row.site, row.where].append((row, age_s))
    places = []
    for some in alike.values():
        row = some[0][0]
        ranks = tuple(sorted(each.rank for each, _ in some))
        age_s = max((age_s for _, age_s in some if age_s is not None), default=None)
        status = next((each.status for each, _ in some if each.status != "ok"), "ok")
        stack = job.stack_of(row)
        places.append(
            Place(
                ranks=ranks,
                status=status,
                age_s=age_s,
                stack=stack.texts if stack else None,
                **{
                    name: getattr(row, name)
                    for name in ("peer", "purpose", "module", "thread", "where")
                },
                **about_op(job, row),
            )
        )
    return tuple(places)
