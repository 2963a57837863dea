"""A live job as Prometheus metrics. Their number doesn't grow with the job's size or its length."""

import copy
import os
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from commlens.analysis.whatif.scenarios import SCENARIOS
from commlens.monitor.monitor import Snapshot
from commlens.monitor.status import LiveStatus
from commlens.tables.process import ProcessState
from commlens.views.budget import rows_of
from commlens.views.live import by_interest
from commlens.views.text import printable
from commlens.wording import split_host

_NAMED = 16  # ranks, hosts, ops or groups that have a series of their own
_FINDINGS = ("missing", "mismatch", "deadlock", "stalled", "dead", "failed", "unmatched", "stuck")


class Metrics(Collector):
    """The Prometheus metrics of the latest snapshot. Any thread may collect them."""

    def __init__(self) -> None:
        self._metrics: list[Metric] = []
        self.update(None)

    def update(self, look: Snapshot | None) -> None:
        """None while there is no job."""
        self._metrics = [
            _gauge("look_timestamp_seconds", "When the records were last looked at.", time.time()),
            _gauge("job_running", "1 while a rank is alive.", bool(look and look.goes_on)),
            *(_of_look(look) if look else ()),
            *(_of_status(look, look.status) if look and look.status else ()),
        ]

    def collect(self) -> list[Metric]:
        return self._metrics


class LabelledByDirectory(Collector):
    """node_exporter merges all textfiles, and refuses a series that two of them have."""

    def __init__(self, metrics: Metrics, directory: Path) -> None:
        self._metrics = metrics
        self._label = {"directory": printable(os.path.abspath(directory))}

    def collect(self) -> Iterator[Metric]:
        for metric in map(copy.copy, self._metrics.collect()):
            metric.samples = [
                each._replace(labels=each.labels | self._label) for each in metric.samples
            ]
            yield metric


def _gauge(name: str, meaning: str, value: float | None) -> Metric:
    """What isn't known has no sample."""
    return _gauges(name, meaning, [], {(): value})


def _gauges(
    name: str, meaning: str, labels: list[str], values: Mapping[tuple[str, ...], float | None]
) -> Metric:
    family = GaugeMetricFamily(f"commlens_{name}", meaning)
    for key, value in values.items():
        named = dict(zip(labels, map(printable, key), strict=True))
        pod, node = split_host(named.get("host", ""))
        if value is not None:
            of_node = {"host": pod, "node": node} if node else {}
            family.add_sample(family.name, named | of_node, float(value))
    return family


def _of_look(look: Snapshot) -> Iterator[Metric]:
    yield _gauge("attempt", "How many runs and restarts have been followed.", look.attempt)
    yield _gauges(
        "ranks",
        "Ranks by state.",
        ["state"],
        {(each.value,): look.states.get(each, 0) for each in ProcessState},
    )
    yield _gauge("step", "The last step that has ended.", look.step)
    yield _gauge("step_seconds", "The median of the last 20 steps.", look.step_s)
    yield _gauge("idle_seconds", "The longest that a live rank has launched no op.", look.still_s)
    slower = look.slower
    yield _gauge(
        "step_slower_ratio",
        "The step against what it was before it got slower, or 1.",
        slower.after_s / slower.before_s if slower else look.step_s and 1,
    )
    yield _gauge(
        "step_slower_from", "The first of the slower steps.", slower.step if slower else None
    )
    found = Counter((each.kind, str(each.suspected).lower()) for each in look.findings)
    yield _gauges(
        "findings",
        "Findings of commlens check that hold now.",
        ["kind", "suspected"],
        {(kind, each): found[kind, each] for kind in _FINDINGS for each in ("false", "true")},
    )
    yield _gauge("hung", "1 while a finding holds ranks up.", look.hang is not None)
    yield _gauge("hung_for_good", "1 if that finding is sure.", look.hangs_for_good)
    hosts = look.check.hosts_at_fault[:_NAMED] if look.check else []
    yield _gauges(
        "host_at_fault",
        "1 for a host that the evidence is against.",
        ["host"],
        {(each,): 1 for each in hosts},
    )


def _of_status(look: Snapshot, status: LiveStatus) -> Iterator[Metric]:
    slowdowns = status.verdict.slowdowns
    # Where nothing could be judged, a zero would be an all-clear.
    kinds = [each.kind for each in SCENARIOS] if status.verdict.judged_steps else ()
    yield _gauges(
        "slowdowns",
        "Slowdowns in the last steps.",
        ["kind"],
        {(kind,): sum(each.kind == kind for each in slowdowns) for kind in kinds},
    )
    yield _gauges(
        "slowdown_cost_seconds",
        "What a step would gain from fixing the costliest slowdown of a kind.",
        ["kind"],
        {
            (kind,): max((each.cost_s for each in slowdowns if each.kind == kind), default=0)
            for kind in kinds
        },
    )
    yield _gauges(
        "step_budget_seconds",
        "Where a mean rank's step goes. The parts add up to the mean of the last steps.",
        ["part", "group"],
        {
            (part, row.name if row.is_group else ""): time_s
            for row in rows_of(status.verdict.budget.parts)
            for part, time_s in row.times_s.items()
        },
    )
    yield _gauge(
        "best_step_seconds",
        "What the budget would add up to with all slowdowns fixed.",
        status.best_step_s,
    )
    by_host = {(host,): each.cost_s for each in slowdowns[::-1] for host in each.hosts[:_NAMED]}
    yield _gauges(
        "host_slowdown_cost_seconds",
        "The same, for a host that a slowdown names.",
        ["host"],
        dict(sorted(by_host.items(), key=lambda each: -each[1])[:_NAMED]),
    )
    yield _gauge(
        "blocked_ratio", "The share of their time that ranks wait in ops.", status.blocked_share
    )
    shares = [rank.waiting_share for rank in status.ranks if rank.waiting_share is not None]
    measures = {"min": min, "median": statistics.median, "max": max} if shares else {}
    yield _gauges(
        "waiting_ratio",
        "The share of its time that a rank waits for others, over all ranks.",
        ["statistic"],
        {(name,): measure(shares) for name, measure in measures.items()},  # type: ignore[operator]
    )
    shown = sorted(status.ranks, key=by_interest(look))[:_NAMED]
    yield _gauges(
        "rank_waiting_ratio",
        "The same, for the ranks at fault and those that wait least.",
        ["rank", "host"],
        {(str(rank.rank), rank.host or ""): rank.waiting_share for rank in shown},
    )
    yield _gauges(
        "bus_bandwidth_bytes_per_second",
        "Of the transfers in the last steps.",
        ["op"],
        {(op,): busbw for op, busbw in list(status.busbw_by_op.items())[:_NAMED]},
    )
    yield _gauges(
        "group_bus_bandwidth_bytes_per_second",
        "The same, for the groups and ops that move the most bytes.",
        ["group", "op"],
        dict(list(status.busbw_by_group.items())[:_NAMED]),
    )
