"""Transfers are slow wherever one host, group or pair of ranks takes part."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Integers
from commlens.analysis.chance import find_excess
from commlens.analysis.whatif.findings import SlowGroup
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.significance import MIN_GAIN_S
from commlens.analysis.whatif.simulator import Change
from commlens.analysis.whatif.wording import Wording
from commlens.wording import size_text, time_text

_SLOWER = 1.5  # healthy groups differ by less, with the switches and NUMA nodes that they cross
_SIZES_PER_DOUBLING = 4  # so that sizes within a fifth of each other count as the same
# Transfers should take equally long if they agree in these. Within a host they are rightly faster.
_COMPARABLE = ["transfer_key", "crosses_hosts", "size"]


@dataclass(frozen=True, kw_only=True)
class SlowLink(Scenario):
    """The fix gives the slow transfers the time that they take in peer groups."""

    kind = "link"
    title = "Slow link"
    bottleneck = "a slow link"

    def describe(self, words: Wording) -> str:
        worst, *others = self.slow_groups
        way = "to and from" if others or len(worst.ranks) != len(words.ranks) else "between"
        return (
            f"{worst.op} of {size_text(words.size_bytes)} on {worst.group} takes "
            f"{time_text(worst.transfer_s)} {way} {words.who}, and "
            f"{time_text(worst.others_transfer_s)} elsewhere{words.when}"
        )


def find(model: StepModel) -> Iterator[Scenario]:
    # With ranks absent, a transfer can't be told from a wait for one of them.
    if not model.has_all_ranks:
        return
    launches = _launches(model)
    ops = launches.group_by("operation", maintain_order=True).agg(
        pl.col(
            "sequence_key", "transfer_key", "step_index", "size", "transfer_s", "is_bound"
        ).first(),
        crosses_hosts=pl.col("host").min() != pl.col("host").max(),
    )
    by_step = ops.group_by(*_COMPARABLE, "sequence_key", "step_index").agg(
        pl.col("transfer_s").median(), is_bound=pl.col("is_bound").mean() >= 0.5, ops=pl.len()
    )
    # Most kinds of transfer differ too little to be worth a closer look.
    transfer_s = pl.col("transfer_s")
    spread_s = (transfer_s - transfer_s.min()).over(*_COMPARABLE, "step_index")
    by_step = by_step.with_columns(differs=spread_s >= MIN_GAIN_S)
    by_step = by_step.filter(pl.col("differs").sum().over(_COMPARABLE) > 1)
    slow = [each for kind in by_step.partition_by(_COMPARABLE) if len(each := _slow_steps(kind))]
    if not slow:
        return
    ops = (
        ops.filter(~pl.col("is_bound"))
        .join(
            pl.concat(slow), on=[*_COMPARABLE, "sequence_key", "step_index"], maintain_order="left"
        )
        .with_columns(extra_s=pl.col("transfer_s") - pl.col("peers_s"))
    )
    members = launches.join(ops.select("operation", "extra_s"), "operation", maintain_order="left")
    added_s = np.zeros(len(model.graph))
    added_s[members["row"].to_numpy()] = -members["extra_s"].to_numpy()
    groups, sampled = _worst_of_each_group(ops, members), launches["step_index"].n_unique()
    steps = ops["step_index"].unique().sort().to_numpy()
    yield SlowLink(
        change=Change(transfer_s=added_s),
        step_indices=model.every_step if len(steps) == sampled else steps,
        launch=groups["row"][0],
        rank_indices=_in_common(groups["rank_index"].to_list(), model),
        cause="slow_link",
        slow_groups=tuple(
            SlowGroup(
                group=model.call_of(row)["group"],
                ranks=tuple(model.ranks[members].tolist()),
                op=model.call_of(row)["op"],
                bytes=max(int(model.graph.bytes[row]), 0),
                transfer_s=transfer_s,
                others_transfer_s=peers_s,
                delay_s=extra_s / sampled * len(model.table.steps),
            )
            for row, members, transfer_s, peers_s, extra_s in groups.rows()
        ),
    )


def _launches(model: StepModel) -> pl.DataFrame:
    """Those with a transfer time. Of an op's rows, one that receives comes first."""
    graph, table, calls = model.graph, model.table, model.calls
    rows = np.flatnonzero(graph.launches & ~np.isnan(graph.least_s))
    call = graph.call[rows]
    rank_index = table.process_indices.searchsorted(graph.process_index[rows])
    columns = {
        "row": rows,
        "operation": graph.operation[rows],
        "is_destination": calls.is_destination[call],
        "step_index": table.steps.searchsorted(graph.step[rows]),
        "rank_index": rank_index,
        "host": np.unique(model.hosts, return_inverse=True)[1][rank_index],
        "sequence_key": calls.sequence_key[call],
        "transfer_key": calls.transfer_key[call],
        "size": np.floor(_SIZES_PER_DOUBLING * np.log2(graph.bytes[rows] + 2)),
        "transfer_s": graph.least_s[rows],
        "is_bound": graph.is_bound[rows],
    }
    order = "operation", "is_destination"
    return pl.DataFrame(columns).sort(order, descending=[False, True], maintain_order=True)


def _slow_steps(comparable: pl.DataFrame) -> pl.DataFrame:
    """The groups and steps in which one kind of transfer is slow, and its time in peer groups."""
    step, group = (
        comparable[name].rank("dense").to_numpy() - 1 for name in ("step_index", "sequence_key")
    )
    count = float(np.median(comparable["ops"].to_numpy()))
    totals_s = np.full((step.max() + 1, group.max() + 1), np.nan)
    totals_s[step, group] = count * comparable["transfer_s"].to_numpy()
    if min(totals_s.shape) < 2:
        return comparable.clear()
    quick_s = np.nanquantile(totals_s, 0.25, axis=1, method="lower", keepdims=True)
    least_s = max((_SLOWER - 1) * float(np.median(quick_s)), count * MIN_GAIN_S)
    excess_s, slow = find_excess(np.where(np.isnan(totals_s), quick_s, totals_s), least_s)
    peers_s = pl.col("transfer_s") - pl.Series(excess_s[step, group] / count)
    # An upper bound can show that a group is quick, but not that it is slow.
    found = comparable.with_columns(peers_s=peers_s).filter(
        pl.Series(slow[step, group]), is_bound=False
    )
    return found.select(*_COMPARABLE, "sequence_key", "step_index", "peers_s")


def _worst_of_each_group(ops: pl.DataFrame, members: pl.DataFrame) -> pl.DataFrame:
    """A row for each slow group or pair, with the op on which it loses most. The worst is first."""
    ranks = members.group_by("operation").agg(pl.col("rank_index").sort(), pl.col("row").first())
    return (
        ops.group_by(*_COMPARABLE, "sequence_key", maintain_order=True)
        .agg(
            pl.col("operation").first(),
            pl.col("transfer_s", "peers_s").median(),
            pl.col("extra_s").sum(),
        )
        .join(ranks, on="operation", maintain_order="left")
        .sort(pl.col("extra_s").round(9), descending=True, maintain_order=True)
        .unique("rank_index", keep="first", maintain_order=True)
        .select("row", "rank_index", "transfer_s", "peers_s", "extra_s")
    )


def _in_common(groups: list[list[int]], model: StepModel) -> Integers:
    """The one rank or host that is in all slow groups, or else all of their ranks."""
    everyone, counts = np.unique(np.concatenate(groups), return_counts=True)
    if (counts == len(groups)).sum() == 1:
        return np.extract(counts == len(groups), everyone)
    common = set.intersection(*(set(model.hosts[members].tolist()) for members in groups))
    return everyone[model.hosts[everyone] == common.pop()] if len(common) == 1 else everyone
