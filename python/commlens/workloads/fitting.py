"""Fits a latency and a bandwidth to what `bench` measured."""

from collections.abc import Sequence

import numpy as np

from commlens.tables.bench import Fit, Measurement


def fit_line(results: Sequence[Measurement]) -> Fit:
    """Least squares of the relative errors, so that small sizes count as much as large ones."""
    sizes, times_s = np.array([(each.bytes, each.time_s) for each in results]).T
    terms = np.stack([1 / times_s, sizes / sizes.max() / times_s], axis=1)
    fits = []
    for used in ([0, 1], [0], [1]):  # neither may come out negative
        weights = np.zeros(2)
        weights[used] = np.linalg.lstsq(terms[:, used], np.ones(len(sizes)), rcond=None)[0]
        if weights.min() >= 0:
            errors = terms @ weights - 1
            algbw = float(sizes.max() / weights[1]) if weights[1] > 0 else None
            spread = float(np.sqrt(np.mean(errors**2))), float(np.abs(errors).max())
            fits.append(Fit(results[0].op, float(weights[0]), algbw, *spread))
    return min(fits, key=lambda fit: fit.rms_error)
