"""How much of a GPU's communication is hidden behind its other kernels."""

import numpy as np

from commlens.analysis.arrays import fresh_part
from commlens.tables.job import Tables


def hidden_share(tables: Tables) -> float | None:
    """The mean over ranks. Null unless the input has the other kernels, as only a trace does."""
    if tables.compute.is_empty():
        return None
    kernels = tables.launches.filter(timing="kernel")
    starts_ns, ends_ns = (kernels[name].to_numpy() for name in ("start_ns", "end_ns"))
    origin_ns = starts_ns.min(initial=2**62)
    fresh_ns = fresh_part(
        kernels["process"].to_numpy(), (starts_ns - origin_ns) * 1.0, (ends_ns - origin_ns) * 1.0
    )
    kernels = kernels.with_columns(start_ns=ends_ns - fresh_ns.astype(np.int64)).filter(
        fresh_ns > 0
    )
    compute = tables.compute.sort("start_ns").partition_by("rank", as_dict=True)
    shares = []
    for key, own in kernels.partition_by("process", as_dict=True).items():
        if key in compute:
            bounds_ns = compute[key].select("start_ns", "end_ns").to_numpy()
            origin_ns = bounds_ns[0, 0]
            # How long the GPU has computed, at each instant at which that starts or stops.
            totals_ns = np.repeat(np.cumsum([0, *np.diff(bounds_ns).ravel()]), 2)[1:-1]
            times_ns = own.select("start_ns", "end_ns").to_numpy() - origin_ns
            computed_ns = np.interp(times_ns, (bounds_ns - origin_ns).ravel(), totals_ns)
            shares.append(np.diff(computed_ns).sum() / np.diff(times_ns).sum())
    return float(np.mean(shares)) if shares else None
